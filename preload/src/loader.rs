//! Finds functions in the loaded objects' own tables.
//!
//! `dlsym` cannot do this for us: it is among the functions to be found, and it locks and allocates.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering::Relaxed};
use std::{cmp, iter, mem, ptr};

use crate::strip_prefix;

const DT_HASH: isize = 4;
const DT_STRTAB: isize = 5;
const DT_SYMTAB: isize = 6;
const DT_GNU_HASH: isize = 0x6fff_fef5;
const DT_VERSYM: isize = 0x6fff_fff0;
const DT_VERDEF: isize = 0x6fff_fffc;
const NO_VERSION: u16 = 1;
const VERSION_IS_HIDDEN: u16 = 0x8000;
const STT_NOTYPE: u8 = 0;
const STT_FUNC: u8 = 2;

/// Which versions of a symbol a search accepts.
#[derive(Clone, Copy)]
pub enum Version {
    /// The default version, or else a hidden one.
    Any,
    /// What `dlsym` accepts.
    Default,
    /// What the loader accepts for a reference to this version: the same version, or a symbol that has none.
    Named(&'static CStr),
}

/// An executable or a library. These fields are the public start of `struct link_map`.
#[repr(C)]
pub struct Object {
    base: usize,
    path: *const c_char,
    dynamic: *const Dynamic,
    next: *const Object,
}

#[repr(C)]
struct Dynamic {
    tag: isize,
    value: usize,
}

/// The start of `struct r_debug`.
#[repr(C)]
struct Objects {
    version: c_int,
    first: *const Object,
}

/// The header of a `DT_GNU_HASH` table. A Bloom filter, the buckets and the chains follow.
#[repr(C)]
struct GnuHash {
    buckets: u32,
    first_symbol: u32,
    filter_words: u32,
    filter_shift: u32,
}

/// The header of a `DT_HASH` table. The buckets and the chains follow.
#[repr(C)]
struct SystemVHash {
    buckets: u32,
    symbols: u32,
}

/// `Elf64_Verdef`. The last two fields are offsets from its own start.
#[repr(C)]
struct VersionDefinition {
    format: u16,
    flags: u16,
    index: u16,
    name_count: u16,
    hash: u32,
    names: u32,
    next: u32,
}

unsafe extern "C" {
    static _r_debug: Objects;
    static _DYNAMIC: Dynamic;
}

impl Object {
    /// This library.
    pub fn own() -> Option<&'static Self> {
        Self::in_search_order().find(|object| object.is_own())
    }

    pub fn c_library() -> Option<&'static Self> {
        Self::in_search_order()
            .find(|object| object.function(c"gnu_get_libc_version", Version::Any).is_some())
    }

    /// Whether the program's calls of `name` come to this library.
    pub fn own_is_first_with(name: &CStr) -> bool {
        Self::in_search_order()
            .find(|object| object.function(name, Version::Any).is_some())
            .is_some_and(Self::is_own)
    }

    /// The executable, and then its libraries. Callers must stop among the objects that were loaded at start-up, since
    /// another thread may unload the later ones.
    pub fn in_search_order() -> impl Iterator<Item = &'static Self> {
        // SAFETY: the loader fills this in before any code runs.
        unsafe { _r_debug.first.as_ref() }.into_iter().flat_map(Self::onwards)
    }

    /// Returns the function `name` of the first object after this one that has it. glibc must have it.
    pub fn function_after(&'static self, name: &CStr, version: Version) -> Option<*mut c_void> {
        self.onwards().skip(1).find_map(|object| object.function(name, version))
    }

    pub fn is_own(&self) -> bool {
        ptr::eq(self.dynamic, &raw const _DYNAMIC)
    }

    fn onwards(&'static self) -> impl Iterator<Item = &'static Self> {
        // SAFETY: every search ends at glibc or before, and objects loaded at start-up stay.
        iter::successors(Some(self), |object| unsafe { object.next.as_ref() })
    }

    pub fn path(&self) -> &CStr {
        // SAFETY: the loader gives each object a name, if only an empty one.
        unsafe { CStr::from_ptr(self.path) }
    }

    fn table<T>(&self, tag: isize) -> Option<*const T> {
        // SAFETY: the section ends with a zero tag, where this stops.
        let entries = (0..).map(|at| unsafe { &*self.dynamic.add(at) });
        let address = entries.take_while(|entry| entry.tag != 0).find(|entry| entry.tag == tag)?.value;
        // The loader relocates these addresses in place, unless the section is read-only, as the vDSO's is. gVisor's
        // vDSO is linked at the top of memory, so only the distance from the section tells which case this is.
        let distance = |address: &usize| address.abs_diff(self.dynamic.addr());
        let address = cmp::min_by_key(address, self.base.wrapping_add(address), distance);
        Some(ptr::with_exposed_provenance(address))
    }

    /// Returns the indexes of the symbols that may be called `name`.
    fn candidates(&self, name: &CStr) -> impl Iterator<Item = usize> {
        let gnu = self.table::<GnuHash>(DT_GNU_HASH);
        let system_v = if gnu.is_none() { self.table::<SystemVHash>(DT_HASH) } else { None };
        // SAFETY: these are the tables that the loader itself searches.
        unsafe {
            let gnu = gnu.and_then(|table| GnuHash::chain(table, name));
            let system_v = system_v.and_then(|table| SystemVHash::chain(table, name));
            gnu.into_iter().flatten().chain(system_v.into_iter().flatten())
        }
    }

    /// Returns the name of the version that has the number `index` in this object.
    fn version_name(&self, index: u16) -> Option<*const c_char> {
        let mut definition = self.table::<VersionDefinition>(DT_VERDEF)?;
        // SAFETY: the definitions form a list, and each leads to the offset of its name.
        unsafe {
            while (*definition).index != index {
                definition =
                    definition.byte_add(Some((*definition).next).filter(|&next| next != 0)? as usize);
            }
            let offset = *definition.byte_add((*definition).names as usize).cast::<u32>();
            Some(self.table::<c_char>(DT_STRTAB)?.add(offset as usize))
        }
    }

    /// Returns the function that this object exports as `name`.
    pub fn function(&self, name: &CStr, wanted: Version) -> Option<*mut c_void> {
        let (symbols, names) = (self.table::<libc::Elf64_Sym>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        let versions = self.table::<u16>(DT_VERSYM);
        // SAFETY: the indexes come from the object's hash table, and the offsets from its symbols.
        unsafe {
            let is_function = |&index: &usize| {
                let symbol = &*symbols.add(index);
                let named = strip_prefix(names.add(symbol.st_name as usize), name.to_bytes_with_nul());
                named.is_some()
                    && symbol.st_shndx != 0
                    && matches!(symbol.st_info & 0xf, STT_FUNC | STT_NOTYPE)
            };
            let version = |index: usize| versions.map_or(NO_VERSION, |all| *all.add(index));
            let is_hidden = |&index: &usize| version(index) & VERSION_IS_HIDDEN != 0;
            let has_version = |index: &usize| match wanted {
                Version::Any => true,
                Version::Default => !is_hidden(index),
                Version::Named(_) if version(*index) <= NO_VERSION => true,
                Version::Named(wanted) => self
                    .version_name(version(*index) & !VERSION_IS_HIDDEN)
                    .is_some_and(|found| strip_prefix(found, wanted.to_bytes_with_nul()).is_some()),
            };
            let index =
                self.candidates(name).filter(is_function).filter(has_version).min_by_key(is_hidden)?;
            Some(ptr::with_exposed_provenance_mut(
                self.base.wrapping_add((*symbols.add(index)).st_value as usize),
            ))
        }
    }
}

impl GnuHash {
    /// # Safety
    /// `table` must be that of a loaded object.
    unsafe fn chain(table: *const Self, name: &CStr) -> Option<impl Iterator<Item = usize>> {
        let add = |hash: u32, &byte: &u8| hash.wrapping_mul(33).wrapping_add(byte.into());
        let hash = name.to_bytes().iter().fold(5381, add);
        // SAFETY: this follows the table's format.
        unsafe {
            let Self { buckets: count, first_symbol, filter_words, .. } = *table;
            let buckets = table.add(1).cast::<usize>().add(filter_words as usize).cast::<u32>();
            let chains = buckets.add(count as usize).wrapping_sub(first_symbol as usize);
            let first = *buckets.add(hash.checked_rem(count)? as usize) as usize;
            let following = move |&index: &usize| (*chains.wrapping_add(index) & 1 == 0).then_some(index + 1);
            Some(iter::successors((first != 0).then_some(first), following))
        }
    }
}

impl SystemVHash {
    /// # Safety
    /// `table` must be that of a loaded object.
    unsafe fn chain(table: *const Self, name: &CStr) -> Option<impl Iterator<Item = usize>> {
        let add = |hash: u32, &byte: &u8| {
            let hash = (hash << 4).wrapping_add(byte.into());
            (hash ^ (hash >> 24 & 0xf0)) & 0x0fff_ffff
        };
        let hash = name.to_bytes().iter().fold(0, add);
        // SAFETY: this follows the table's format.
        unsafe {
            let (count, buckets) = ((*table).buckets, table.add(1).cast::<u32>());
            let chains = buckets.add(count as usize);
            let first = *buckets.add(hash.checked_rem(count)? as usize) as usize;
            let chain = iter::successors(Some(first), move |&index| Some(*chains.add(index) as usize));
            Some(chain.take_while(|&index| index != 0))
        }
    }
}

/// The function that a program would have called without this library.
pub struct Next {
    name: &'static CStr,
    version: Version,
    address: AtomicPtr<c_void>,
    is_in_c_library: AtomicBool,
}

const fn c_string(text: &'static str) -> &'static CStr {
    let Ok(text) = CStr::from_bytes_with_nul(text.as_bytes()) else { panic!("not a C string") };
    text
}

impl Next {
    /// For a function that this library exports without a version. `name` ends with a zero.
    pub const fn new(name: &'static str) -> Self {
        Self {
            name: c_string(name),
            version: Version::Any,
            address: AtomicPtr::new(ptr::null_mut()),
            is_in_c_library: AtomicBool::new(false),
        }
    }

    /// For one version of a function. Both strings end with a zero.
    pub const fn with_version(name: &'static str, version: &'static str) -> Self {
        Self { version: Version::Named(c_string(version)), ..Self::new(name) }
    }

    /// # Safety
    /// `F` must be a pointer to a function of the right type.
    #[inline]
    pub unsafe fn get<F>(&self) -> Option<F> {
        // SAFETY: the caller's promise.
        self.address().map(|address| unsafe { mem::transmute_copy(&address) })
    }

    #[inline]
    pub fn address(&self) -> Option<*mut c_void> {
        Some(self.address.load(Relaxed)).filter(|address| !address.is_null()).or_else(|| self.find())
    }

    /// Whether the function is glibc's own, and not that of another library in front of glibc.
    #[inline]
    pub fn is_in_c_library(&self) -> bool {
        self.address().is_some() && self.is_in_c_library.load(Relaxed)
    }

    #[cold]
    fn find(&self) -> Option<*mut c_void> {
        let address = Object::own()?.function_after(self.name, self.version)?;
        let own = Object::c_library().and_then(|library| library.function(self.name, self.version));
        self.is_in_c_library.store(own == Some(address), Relaxed);
        self.address.store(address, Relaxed);
        Some(address)
    }
}
