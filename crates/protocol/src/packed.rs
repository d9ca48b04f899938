//! What a stream's text shows of chunks that hold several tokens.

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PackedText {
    /// The words that shared a chunk with an earlier word. No token spans two.
    further_words: u32,
    /// Of Chinese, Japanese and Korean, which spaces do not divide into tokens.
    wide_characters: u32,
}

impl PackedText {
    /// `text` is one chunk's, as the inside of a JSON string.
    pub fn add(&mut self, text: &[u8]) {
        let (mut words, mut is_in_word, mut is_escaped) = (0u32, false, false);
        for &byte in text {
            let is_space = byte == b' ' || (is_escaped && byte == b'n');
            is_escaped = byte == b'\\' && !is_escaped;
            // A tokenizer may join punctuation to the line break before or after it.
            let is_letter = !is_space && (byte.is_ascii_alphanumeric() || !byte.is_ascii());
            words += u32::from(is_letter && !is_in_word);
            is_in_word = !is_space && (is_in_word || is_letter);
            // These begin the UTF-8 of U+3000 to U+D7FF.
            let is_wide = (0xe3..=0xed).contains(&byte);
            self.wide_characters = self.wide_characters.saturating_add(is_wide.into());
        }
        self.further_words = self.further_words.saturating_add(words.saturating_sub(1));
    }

    pub fn least_tokens(&self, chunks: u32) -> u32 {
        /// Over a reply, the best tokenizers fit fewer than this many in a token.
        const WIDE_PER_TOKEN: u32 = 2;
        chunks.saturating_add(self.further_words).max(self.wide_characters / WIDE_PER_TOKEN)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_cannot_be_one_token_counts_as_more() {
        for (chunks, tokens) in [
            (&[" one", ".\\n\\n", "  two", r"C:\\new", "你好"][..], 5),
            (&["one two, three", " four"], 4),
            (&[r"one\ntwo\n\nthree"], 3),
            (&["今天天气很好我们去公园散步"], 6),
        ] {
            let mut text = PackedText::default();
            chunks.iter().for_each(|chunk| text.add(chunk.as_bytes()));
            assert_eq!(text.least_tokens(chunks.len() as u32), tokens, "{chunks:?}");
        }
    }
}
