//! Allocation that reports failure instead of aborting the host.

use crate::{During, Result, err};
use bytemuck::Pod;
use memmap2::MmapMut;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

/// A large, page-aligned, zeroed array. Pages take memory only once they are written.
pub struct Buffer<T> {
    pages: Option<MmapMut>,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub fn zeroed(len: usize) -> Result<Self> {
        let bytes = len.checked_mul(size_of::<T>()).ok_or_else(|| err!("cannot allocate {len} elements"))?;
        let pages = (bytes > 0).then(|| MmapMut::map_anon(bytes)).transpose();
        Ok(Self { pages: pages.during(|| format!("cannot allocate {bytes} bytes"))?, element: PhantomData })
    }

    /// Makes room for at least `len` elements. Growing discards the contents.
    pub fn reserve(&mut self, len: usize) -> Result<()> {
        if len > self.len() {
            *self = Self::zeroed(len)?;
        }
        Ok(())
    }

    /// Changes the length and keeps the contents that fit. Shrinking gives memory back.
    pub fn resize(&mut self, len: usize) -> Result<()> {
        #[cfg(target_os = "linux")]
        if let (Some(pages), Some(bytes @ 1..)) = (&mut self.pages, len.checked_mul(size_of::<T>())) {
            // SAFETY: the mapping is anonymous, so all of it stays backed, and `&mut self` excludes any borrow of it.
            let moved = unsafe { pages.remap(bytes, memmap2::RemapOptions::new().may_move(true)) };
            return moved.during(|| format!("cannot allocate {bytes} bytes"));
        }
        let (mut resized, kept) = (Self::zeroed(len)?, len.min(self.len()));
        resized[..kept].copy_from_slice(&self[..kept]);
        *self = resized;
        Ok(())
    }

    /// Asks for huge pages, which suits a buffer that will be used whole.
    pub fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        if let Some(pages) = &self.pages {
            // Only a hint: kernels without transparent huge pages refuse it.
            let _ = pages.advise(memmap2::Advice::HugePage);
        }
    }
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self { pages: None, element: PhantomData }
    }
}

impl<T: Pod> Deref for Buffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        self.pages.as_deref().map_or(&[], bytemuck::cast_slice)
    }
}

impl<T: Pod> DerefMut for Buffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        self.pages.as_deref_mut().map_or(&mut [], bytemuck::cast_slice_mut)
    }
}

/// `vec![value; len]` for a length that comes from input.
pub fn try_filled<T: Clone>(len: usize, value: T) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    try_resize(&mut vector, len, value)?;
    Ok(vector)
}

/// `Vec::resize` for a length that comes from input.
pub fn try_resize<T: Clone>(vector: &mut Vec<T>, len: usize, value: T) -> Result<()> {
    vector.try_reserve(len.saturating_sub(vector.len()))?;
    vector.resize(len, value);
    Ok(())
}

/// `to_vec` for a length that comes from input.
pub fn try_copied<T: Copy>(values: &[T]) -> Result<Vec<T>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(values.len())?;
    copy.extend_from_slice(values);
    Ok(copy)
}

/// Fails unless the process could now allocate `bytes`. For work whose own allocations cannot report failure, such as
/// another crate's. It reserves nothing, so leave a margin.
pub fn ensure_room(bytes: usize) -> Result<()> {
    const TAKEN_FOR_GRANTED: usize = 1 << 20;
    let fits = bytes <= TAKEN_FOR_GRANTED || MmapMut::map_anon(bytes).is_ok();
    if fits { Ok(()) } else { Err(err!("out of memory: {bytes} more bytes are needed")) }
}
