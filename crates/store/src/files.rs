use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

/// By way of another file, so that a crash leaves the old one whole.
pub fn replace_file(path: &Path, contents: &[u8]) -> io::Result<()> {
    let unfinished = path.with_extension(format!("{}.part", std::process::id()));
    let replace = || {
        let mut file = File::create(&unfinished)?;
        file.write_all(contents)?;
        file.sync_all()?;
        fs::rename(&unfinished, path)
    };
    replace().inspect_err(|_| drop(fs::remove_file(&unfinished)))
}
