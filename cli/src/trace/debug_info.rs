//! Reading an ELF file's DWARF and symbols.
//!
//! addr2line's own loader would do that too, but brings a dozen crates for compressed sections.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use gimli::{Dwarf, EndianRcSlice, NativeEndian, SectionId};
use object::{Object, ObjectSection, ObjectSymbol, ReadCache, SymbolKind};

pub struct DebugInfo {
    pub dwarf: Option<addr2line::Context<EndianRcSlice<NativeEndian>>>,
    functions: Vec<(Range<u64>, String)>,
}

impl DebugInfo {
    pub fn read(path: &Path) -> Option<Self> {
        // The path is the process's to choose, and opening a pipe would never return.
        let contents = ReadCache::new(path.is_file().then(|| File::open(path).ok())??);
        let file = object::File::parse(&contents).ok()?;
        let section = |id: SectionId| {
            let bytes = file.section_by_name(id.name()).and_then(|section| section.uncompressed_data().ok());
            gimli::Result::Ok(EndianRcSlice::new(bytes.unwrap_or_default().into(), NativeEndian))
        };
        let dwarf = Dwarf::load(section).and_then(addr2line::Context::from_dwarf).ok();
        let functions =
            file.symbols().chain(file.dynamic_symbols()).filter(|it| it.kind() == SymbolKind::Text);
        let functions = functions.filter_map(|it| {
            Some((it.address()..it.address().checked_add(it.size())?, it.name().ok()?.into()))
        });
        Some(Self { dwarf, functions: functions.collect() })
    }

    pub fn symbol_at(&self, address: u64) -> Option<&str> {
        self.functions.iter().find(|(range, _)| range.contains(&address)).map(|(_, name)| &**name)
    }
}
