//! Keeping an aligned word whole where it lies across two packets.

/// The trailing bytes of a packet that ended inside an aligned 8-byte word. They are written together with
/// the start of the next packet, so that the program never sees the word half written.
#[derive(Clone, Copy, Default)]
pub(crate) struct Carry {
    word: [u8; 8],
    len: usize,
}

impl Carry {
    /// Calls `write` for the carried bytes and then for `data`, which lies `offset` bytes into its message.
    /// The last `keep` bytes, fewer than eight, are carried over instead.
    #[inline]
    pub(super) fn place<E>(
        &mut self,
        offset: u32,
        data: &[u8],
        keep: usize,
        mut write: impl FnMut(u32, &[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.len == 0 && keep == 0 {
            return write(offset, data);
        }
        let (data, kept) = data.split_at(data.len().saturating_sub(keep));
        let (joining, rest) = data.split_at(((8 - self.len) % 8).min(data.len()));
        self.word[self.len..][..joining.len()].copy_from_slice(joining);
        let parts = [
            (offset - self.len as u32, &self.word[..self.len + joining.len()]),
            (offset + joining.len() as u32, rest),
        ];
        parts
            .into_iter()
            .filter(|(_, part)| !part.is_empty())
            .try_for_each(|(offset, part)| write(offset, part))?;
        self.len = kept.len();
        self.word[..kept.len()].copy_from_slice(kept);
        Ok(())
    }
}
