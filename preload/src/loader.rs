//! Finds functions in the loaded objects' own tables.
//!
//! `dlsym` cannot do this for us: it is among the functions to be found, and it locks and allocates.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::{iter, mem, ptr};

use crate::strip_prefix;

const DT_STRTAB: isize = 5;
const DT_SYMTAB: isize = 6;
const DT_GNU_HASH: isize = 0x6fff_fef5;
const DT_VERSYM: isize = 0x6fff_fff0;
const VERSION_IS_OLD: u16 = 0x8000;
const STT_FUNC: u8 = 2;

/// The public start of `struct link_map`.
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
struct HashTable {
    buckets: u32,
    first_symbol: u32,
    filter_words: u32,
    filter_shift: u32,
}

unsafe extern "C" {
    static _r_debug: Objects;
    static _DYNAMIC: Dynamic;
}

impl Object {
    /// This library.
    pub fn own() -> Option<&'static Self> {
        Self::find(Self::is_own)
    }

    /// Whether the program's calls of `name` come to this library.
    pub fn own_is_first_with(name: &CStr) -> bool {
        Self::find(|object| object.function(name).is_some()).is_some_and(Self::is_own)
    }

    fn find(wanted: impl Fn(&Self) -> bool) -> Option<&'static Self> {
        // SAFETY: the loader fills this in before any code runs.
        unsafe { _r_debug.first.as_ref() }?.onwards().find(|object| wanted(object))
    }

    fn is_own(&self) -> bool {
        ptr::eq(self.dynamic, &raw const _DYNAMIC)
    }

    fn onwards(&'static self) -> impl Iterator<Item = &'static Self> {
        // SAFETY: every search ends at the C library or before, and objects loaded at start-up stay.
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
        // The loader relocates these in place, unless the section is read-only.
        Some(ptr::with_exposed_provenance(if address < self.base { self.base + address } else { address }))
    }

    /// The indexes of the symbols that may be called `name`.
    fn candidates(&self, name: &CStr) -> Option<impl Iterator<Item = usize>> {
        let hash = name
            .to_bytes()
            .iter()
            .fold(5381u32, |hash, &byte| hash.wrapping_mul(33).wrapping_add(byte.into()));
        let table = self.table::<HashTable>(DT_GNU_HASH)?;
        // SAFETY: this follows the table's format, as the loader does for each symbol that it binds.
        unsafe {
            let HashTable { buckets: count, first_symbol, filter_words, .. } = *table;
            let buckets = table.add(1).cast::<usize>().add(filter_words as usize).cast::<u32>();
            let chains = buckets.add(count as usize).wrapping_sub(first_symbol as usize);
            let first = *buckets.add(hash.checked_rem(count)? as usize) as usize;
            let following = move |&index: &usize| (*chains.wrapping_add(index) & 1 == 0).then_some(index + 1);
            Some(iter::successors((first != 0).then_some(first), following))
        }
    }

    /// The function that it exports as `name`, in the default version if there is one.
    pub fn function(&self, name: &CStr) -> Option<*mut c_void> {
        let (symbols, names) = (self.table::<libc::Elf64_Sym>(DT_SYMTAB)?, self.table::<c_char>(DT_STRTAB)?);
        let versions = self.table::<u16>(DT_VERSYM);
        // SAFETY: the indexes come from the object's hash table, and the offsets from its symbols.
        unsafe {
            let is_wanted = |&index: &usize| {
                let symbol = &*symbols.add(index);
                let named = strip_prefix(names.add(symbol.st_name as usize), name.to_bytes_with_nul());
                named.is_some() && symbol.st_shndx != 0 && symbol.st_info & 0xf == STT_FUNC
            };
            let is_old = |&index: &usize| versions.is_some_and(|all| *all.add(index) & VERSION_IS_OLD != 0);
            let index = self.candidates(name)?.filter(is_wanted).min_by_key(is_old)?;
            Some(ptr::with_exposed_provenance_mut(self.base + (*symbols.add(index)).st_value as usize))
        }
    }
}

/// The function that a program would have called without this library.
pub struct Next {
    name: &'static CStr,
    address: AtomicPtr<c_void>,
}

impl Next {
    /// `name` ends with a zero.
    pub const fn new(name: &'static str) -> Self {
        let Ok(name) = CStr::from_bytes_with_nul(name.as_bytes()) else { panic!("not a C string") };
        Self { name, address: AtomicPtr::new(ptr::null_mut()) }
    }

    /// # Safety
    /// `F` must be a pointer to a function of its type.
    #[inline]
    pub unsafe fn get<F>(&self) -> Option<F> {
        let address = Some(self.address.load(Relaxed)).filter(|address| !address.is_null());
        // SAFETY: the caller's promise.
        address.or_else(|| self.find()).map(|address| unsafe { mem::transmute_copy(&address) })
    }

    #[cold]
    fn find(&self) -> Option<*mut c_void> {
        let address = Object::own()?.onwards().skip(1).find_map(|object| object.function(self.name))?;
        self.address.store(address, Relaxed);
        Some(address)
    }
}
