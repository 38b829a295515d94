//! Objects that C holds by pointer.
//!
//! Each object is a `#[repr(C)]` struct around the public struct that C sees, and is owned by one
//! process-wide table. An object holds an `Arc` of each object that it uses, so destroying one of those fails
//! with `EBUSY`.
//!
//! In a forked child, any lock of an inherited object may be held for ever. Only this module deals with that:
//! [`Handle::get`] refuses such an object, and [`find`] skips it.

use std::any::{Any, TypeId};
use std::cell::{Cell, UnsafeCell};
use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once};

use urxe_net::Generation;
use urxe_runtime::os::memory::ensure_room;

use crate::boundary::{Error, Result, ensure};
use crate::unacknowledged::Unacknowledged;

/// The context that an object belongs to. Contexts are told apart by this value's address.
pub struct Owner(pub Generation);

pub trait Object: Any + Send + Sync {
    /// Where the public struct starts.
    fn offset() -> usize
    where
        Self: Sized,
    {
        0
    }

    fn owner(&self) -> &Owner;

    /// The key under which [`find`] looks the object up, if it is ever looked for.
    fn key(&self) -> Option<u64> {
        None
    }

    /// Fails if something other than an `Arc` keeps the object in use.
    fn ensure_idle(&self) -> Result<()> {
        Ok(())
    }

    /// The object's unacknowledged events, if it raises events. Destroying it waits for them.
    fn unacknowledged(&self) -> Option<&Unacknowledged> {
        None
    }

    /// Returns the pointer that C knows the object by.
    fn as_c<C>(&self) -> *mut C
    where
        Self: Sized,
    {
        ptr::from_ref(self).wrapping_byte_add(Self::offset()).cast_mut().cast()
    }
}

/// Implements [`Object`] for types that need nothing more than their `context`.
macro_rules! objects_of_a_context {
    ($($type:ty),*) => {$(
        impl $crate::handle::Object for $type {
            fn owner(&self) -> &$crate::handle::Owner {
                &self.context
            }
        }
    )*};
}

/// The part of an object that the program reads, and in a few members writes.
#[repr(transparent)]
pub struct Public<C>(UnsafeCell<C>);

// SAFETY: libibverbs leaves it to the program not to race on these members.
unsafe impl<C> Send for Public<C> {}
// SAFETY: as above.
unsafe impl<C> Sync for Public<C> {}

impl<C> Public<C> {
    pub fn new(value: C) -> Self {
        Self(UnsafeCell::new(value))
    }

    pub fn as_ptr(&self) -> *mut C {
        self.0.get()
    }
}

/// Reads or assigns one member of a [`Public`] struct, and leaves the others to other threads.
macro_rules! member {
    ($public:expr, $($field:ident).+ = $value:expr) => {{
        let (public, value) = ($public.as_ptr(), $value);
        // SAFETY: the pointer comes from a live cell, and no reference into it is ever made.
        unsafe { (*public).$($field).+ = value };
    }};
    ($public:expr, $($field:ident).+) => {{
        let public = $public.as_ptr();
        // SAFETY: as above.
        unsafe { (*public).$($field).+ }
    }};
}

/// Every object, by the address that C knows. Nothing may be dropped, and no verb called, while the table is
/// locked.
struct Table {
    by_address: BTreeMap<usize, Arc<dyn Object>>,
    by_context: BTreeSet<(usize, usize)>,
    by_key: BTreeSet<(TypeId, u64, usize)>,
}

impl Table {
    fn insert(&mut self, address: usize, object: Arc<dyn Object>) {
        self.by_context.insert((ptr::from_ref(object.owner()).addr(), address));
        self.by_key.extend(Self::key_of(address, &*object));
        self.by_address.insert(address, object);
    }

    fn remove(&mut self, address: usize) -> Option<Arc<dyn Object>> {
        let object = self.by_address.remove(&address)?;
        self.by_context.remove(&(ptr::from_ref(object.owner()).addr(), address));
        Self::key_of(address, &*object).map(|key| self.by_key.remove(&key));
        Some(object)
    }

    fn key_of(address: usize, object: &dyn Object) -> Option<(TypeId, u64, usize)> {
        Some(((object as &dyn Any).type_id(), object.key()?, address))
    }
}

static OBJECTS: Mutex<Table> =
    Mutex::new(Table { by_address: BTreeMap::new(), by_context: BTreeSet::new(), by_key: BTreeSet::new() });

fn objects() -> MutexGuard<'static, Table> {
    urxe_net::lock(&OBJECTS)
}

/// Makes `fork` take the table's lock, so that a child never inherits it locked by another thread.
fn prepare_for_forks() {
    thread_local!(static HELD: Cell<Option<MutexGuard<'static, Table>>> = const { Cell::new(None) });
    extern "C" fn lock() {
        let _ = HELD.try_with(|held| held.set(Some(objects())));
    }
    extern "C" fn unlock() {
        let _ = HELD.try_with(Cell::take);
    }
    static ONCE: Once = Once::new();
    // SAFETY: the handlers touch nothing but the lock.
    ONCE.call_once(|| _ = unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(unlock)) });
}

#[inline]
fn is_inherited(object: &impl Object) -> bool {
    !object.owner().0.is_current()
}

fn downcast<T: Object>(object: &Arc<dyn Object>) -> Option<Arc<T>> {
    (object.clone() as Arc<dyn Any + Send + Sync>).downcast().ok()
}

/// A pointer from C to one of our objects.
#[repr(transparent)]
pub struct Handle<T>(*const T);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

impl<T: Object> Handle<T> {
    /// Takes a pointer that the program has put in a struct. Like any argument, it is trusted to
    /// be null or valid.
    pub fn from_c<C>(pointer: *mut C) -> Self {
        Self(pointer.cast())
    }

    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    /// Returns the object, unless it was made before a fork.
    #[inline]
    pub fn get<'a>(self) -> Result<&'a T> {
        let object = self.get_for_query()?;
        if is_inherited(object) {
            return Err(Error::new(libc::EIO, "the device was opened before a fork; open it again"));
        }
        Ok(object)
    }

    /// Returns the object, even in a forked child. The caller must take none of its locks.
    #[inline]
    pub fn get_for_query<'a>(self) -> Result<&'a T> {
        ensure(!self.is_null(), "an object is null")?;
        // SAFETY: the program keeps an object alive for the call that it passes it to.
        Ok(unsafe { &*self.0.byte_sub(T::offset()) })
    }

    /// Returns the object, which cannot be destroyed until the result is dropped.
    pub fn share(self) -> Result<Arc<T>> {
        let object = objects().by_address.get(&self.0.addr()).and_then(downcast);
        object.ok_or_else(|| Error::invalid("an object is null, destroyed or of the wrong type"))
    }

    /// Like [`Self::share`], but fails unless the object belongs to `context`.
    pub fn share_in(self, context: &Owner) -> Result<Arc<T>> {
        let object = self.share()?;
        ensure(ptr::eq(object.owner(), context), "an object belongs to another context")?;
        Ok(object)
    }

    /// Like [`Self::share_in`], but returns `None` for null.
    pub fn optional_in(self, context: &Owner) -> Result<Option<Arc<T>>> {
        (!self.is_null()).then(|| self.share_in(context)).transpose()
    }

    pub fn destroy(self) -> Result<()> {
        let object = self.share()?;
        let own = Some(&*object).filter(|object| !is_inherited(*object));
        own.map_or(Ok(()), T::ensure_idle)?;
        {
            let mut objects = objects();
            if Arc::strong_count(&object) > 2 {
                return Err(Error::new(libc::EBUSY, "other objects use it; destroy them first"));
            }
            objects.remove(self.0.addr());
        }
        if let Some(events) = own.and_then(T::unacknowledged) {
            events.wait();
        }
        Ok(())
    }
}

/// Returns a unique value for the `handle` member of a new object, which the kernel would normally assign.
pub fn number() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// Hands a new object to C.
pub fn publish<T: Object, C>(object: impl Into<Arc<T>>) -> *mut C {
    let object = object.into();
    let pointer: *mut C = object.as_c();
    prepare_for_forks();
    objects().insert(pointer.expose_provenance(), object);
    pointer
}

/// Hands C an object that raises events. `make` gets the tag for them, which is its future address.
pub fn publish_tagged<T: Object, C>(make: impl FnOnce(u64) -> Result<T>) -> Result<*mut C> {
    let place = Place::new()?;
    let tag = place.tag();
    place.publish(|| make(tag))
}

/// The memory for an object that raises events. Its address is their tag.
pub struct Place<T>(Arc<MaybeUninit<T>>);

impl<T: Object> Place<T> {
    pub fn new() -> Result<Self> {
        ensure_room(0)?;
        Ok(Self(Arc::new_uninit()))
    }

    pub fn tag(&self) -> u64 {
        Arc::as_ptr(&self.0).addr() as u64
    }

    pub fn publish<C>(mut self, make: impl FnOnce() -> Result<T>) -> Result<*mut C> {
        Arc::get_mut(&mut self.0).expect("it is not shared yet").write(make()?);
        // SAFETY: it has just been written.
        Ok(publish::<T, C>(unsafe { self.0.assume_init() }))
    }
}

/// Counts an unacknowledged event for the object with this tag. Returns false if the object has been
/// destroyed meanwhile.
pub fn deliver_event(tag: u64) -> bool {
    objects()
        .by_address
        .get(&(tag as usize))
        .and_then(|object| object.unacknowledged())
        .map(Unacknowledged::add)
        .is_some()
}

/// Searches the objects of a type that have this [`Object::key`].
pub fn find<T: Object>(key: u64, wanted: impl Fn(&T) -> bool) -> Option<Arc<T>> {
    let wanted = |object: &T| !is_inherited(object) && wanted(object);
    let is_wanted = |object: &&Arc<dyn Object>| (&***object as &dyn Any).downcast_ref().is_some_and(wanted);
    let (objects, kind) = (objects(), TypeId::of::<T>());
    let addresses = objects.by_key.range((kind, key, 0)..=(kind, key, usize::MAX));
    addresses.filter_map(|(.., address)| objects.by_address.get(address)).find(is_wanted).and_then(downcast)
}

/// Destroys a context and all the objects that it still has, as the kernel would.
pub fn destroy_all(context: &Owner) {
    let (mut objects, context) = (objects(), ptr::from_ref(context).addr());
    let addresses: Vec<_> = objects.by_context.range((context, 0)..=(context, usize::MAX)).copied().collect();
    let its: Vec<_> = addresses.into_iter().map(|(_, address)| objects.remove(address)).collect();
    drop(objects);
    drop(its);
}

/// Returns the pointer that C knows an object by, or null.
pub fn or_null<T: Object, C>(object: &Option<Arc<T>>) -> *mut C {
    object.as_ref().map_or(ptr::null_mut(), |object| object.as_c())
}
