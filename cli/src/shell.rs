//! Quotes words for a POSIX shell.

/// Returns `text` as one shell word, in which nothing is expanded.
pub fn quoted(text: &[u8]) -> Vec<u8> {
    let pieces: Vec<_> = text.split(|&byte| byte == b'\'').collect();
    [b"'", &pieces.join(&br"'\''"[..])[..], b"'"].concat()
}

/// Like [`quoted`], but leaves a word unquoted if it has no special characters.
pub fn word(text: &[u8]) -> Vec<u8> {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_./,:=%@+".contains(byte);
    if !text.is_empty() && text.iter().all(is_plain) { text.into() } else { quoted(text) }
}
