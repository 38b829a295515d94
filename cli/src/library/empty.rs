//! A 32-bit shared library with nothing in it.
//!
//! urxe's library is 64-bit, and a 32-bit program's loader would print an error about it. That loader is given this
//! library instead, so that such a program runs as it does without urxe.

use object::elf;

const FILE_HEADER: u32 = 52;
const PROGRAM_HEADER: u32 = 32;
const SEGMENTS: u32 = 3;
const DYNAMIC: u32 = FILE_HEADER + SEGMENTS * PROGRAM_HEADER;
/// Two entries, and then zeros that serve as the last entry, the null symbol and the empty string table.
const ZEROS: u32 = DYNAMIC + 16;
const SIZE: u32 = ZEROS + 16;

/// The machine and the flags of the 32-bit programs that this architecture runs.
const TARGET: (u16, u32) =
    if cfg!(target_arch = "aarch64") { (elf::EM_ARM.0, elf::EF_ARM_EABI_VER5.0) } else { (elf::EM_386.0, 0) };

/// Returns the ELF file.
pub fn bytes() -> Vec<u8> {
    let halves = |low: u32, high: u32| low | high << 16;
    // The magic number; then 32 bits, little-endian, and version 1.
    let identity = [u32::from_le_bytes(elf::ELFMAG), u32::from_le_bytes([1, 1, 1, 0]), 0, 0];
    let header = [
        halves(elf::ET_DYN.0.into(), TARGET.0.into()),
        1,           // e_version
        0,           // e_entry
        FILE_HEADER, // e_phoff
        0,           // e_shoff
        TARGET.1,
        halves(FILE_HEADER, PROGRAM_HEADER),
        halves(SEGMENTS, 0),
        0,
    ];
    let segment = |kind, start, size, alignment| {
        [kind, start, start, start, size, size, elf::PF_R.0 | elf::PF_W.0, alignment]
    };
    let segments = [
        segment(elf::PT_LOAD.0, 0, SIZE, 64 << 10),
        segment(elf::PT_DYNAMIC.0, DYNAMIC, SIZE - DYNAMIC, 4),
        // Without this, the loader would make the program's stack executable.
        segment(elf::PT_GNU_STACK.0, 0, 0, 16),
    ];
    let dynamic = [elf::DT_SYMTAB.0 as u32, ZEROS, elf::DT_STRTAB.0 as u32, ZEROS, 0, 0, 0, 0];
    [&identity[..], &header, segments.as_flattened(), &dynamic]
        .concat()
        .into_iter()
        .flat_map(u32::to_le_bytes)
        .collect()
}
