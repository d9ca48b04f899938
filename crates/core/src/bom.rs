use std::borrow::Cow;

/// UTF-8 text without the byte order mark that Windows editors put at its start. Valid text is not
/// copied, and bytes that are not UTF-8 become U+FFFD.
pub fn without_bom(text: &(impl AsRef<[u8]> + ?Sized)) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode_with_bom_removal(text.as_ref()).0
}
