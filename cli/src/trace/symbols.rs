//! Turning a process's return addresses into functions, files and lines.

use std::collections::HashMap;
use std::path::Path;
use std::{env, fmt};

use serde::Serialize;
use urxe_runtime::observe::recorder::Module;

use super::debug_info::DebugInfo;

/// The number of frames shown on one line.
const SHOWN: usize = 4;
/// The headers that define verbs as inline functions. Their frames are hidden to show the caller's line.
const HEADERS: [&str; 3] = ["infiniband/verbs.h", "rdma/rdma_verbs.h", "rdma/rdma_cma.h"];
/// Frames of these crates are hidden, so that a Rust program sees only its own.
const CRATES: [&str; 7] =
    ["urxe::", "urxe_runtime::", "urxe_cq::", "rxe_core::", "core::", "std::", "alloc::"];

/// One stack frame. Its field names appear in `--report`, and so must never change.
#[derive(Clone, Debug, Serialize)]
pub struct Frame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The path of the executable or library that `address` is relative to.
    pub module: String,
    pub address: u64,
}

/// Resolves addresses, and caches each file's debug information.
#[derive(Default)]
pub struct Symbols(HashMap<String, Option<DebugInfo>>);

impl Symbols {
    /// Returns the program's own frames, the innermost first, with those that were inlined.
    pub fn frames(&mut self, modules: &[Module], callers: &[u64]) -> Vec<Frame> {
        // A return address belongs to the line after the call.
        let places = callers.iter().filter_map(|address| Module::find(modules, address.checked_sub(1)?));
        let mut frames = Vec::new();
        for (module, address) in places.filter(|(module, _)| !is_of_the_system(module)) {
            frames.extend(self.resolve(module, address).into_iter().filter(Frame::is_the_programs));
        }
        frames
    }

    /// Formats the result of [`Self::frames`] as one line. Returns `None` if there are no frames.
    pub fn place(&mut self, modules: &[Module], callers: &[u64]) -> Option<String> {
        let frames = self.frames(modules, callers);
        let shown: Vec<_> = frames.iter().take(SHOWN).map(Frame::to_string).collect();
        (!shown.is_empty()).then(|| shown.join(", from "))
    }

    fn resolve(&mut self, module: &Module, address: u64) -> Vec<Frame> {
        let info = self
            .0
            .entry(module.path.clone())
            .or_insert_with(|| DebugInfo::read(module.path.as_ref()))
            .as_ref();
        let bare = Frame { function: None, file: None, line: None, module: module.path.clone(), address };
        let mut frames = Vec::new();
        if let Some(mut found) =
            info.and_then(|info| info.dwarf.as_ref()?.find_frames(address).skip_all_loads().ok())
        {
            while let Ok(Some(addr2line::Frame { function, location, .. })) = found.next() {
                frames.push(Frame {
                    function: function.and_then(|name| Some(name.demangle().ok()?.into_owned())),
                    file: location.as_ref().and_then(|location| Some(location.file?.into())),
                    line: location.and_then(|location| location.line),
                    ..bare.clone()
                });
            }
        }
        let mut outermost = frames.pop().unwrap_or(bare);
        if outermost.function.is_none() {
            let symbol = info.and_then(|info| info.symbol_at(address));
            outermost.function = symbol.map(|name| addr2line::demangle_auto(name.into(), None).into_owned());
        }
        frames.push(outermost);
        frames
    }
}

fn is_of_the_system(module: &Module) -> bool {
    ["libc.so", "libc-2.", "libpthread", "ld-linux"].iter().any(|name| module.file_name().starts_with(name))
}

impl Frame {
    fn is_the_programs(&self) -> bool {
        let function = self.function.as_deref().unwrap_or_default().trim_start_matches('<');
        let is_verb = match &self.file {
            Some(file) => HEADERS.iter().any(|header| file.ends_with(header)),
            None => function.starts_with("ibv_"),
        };
        !(is_verb || function == "_start" || CRATES.iter().any(|name| function.starts_with(name)))
    }
}

/// Such as `send_reply (src/server.c:120)`, or `send_reply (server+0x1a2b)` without debug information.
impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let place = match (&self.file, self.line) {
            (Some(file), Some(line)) => {
                let within = env::current_dir().ok().and_then(|here| Path::new(file).strip_prefix(here).ok());
                format!("{}:{line}", within.unwrap_or(Path::new(file)).display())
            }
            _ => format!("{}+{:#x}", self.module.rsplit('/').next().unwrap_or_default(), self.address),
        };
        match &self.function {
            Some(function) => write!(f, "{function} ({place})"),
            None => f.write_str(&place),
        }
    }
}
