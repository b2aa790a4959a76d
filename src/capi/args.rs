//! Checked conversions of C arguments. Each error names the argument.
//!
//! The unsafe functions need the crate's contract to hold for as long as their result is in use.

use std::ffi::{CStr, c_char};
use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::PathBuf;

use hearth::{DType, MAX_SEQUENCES, Source};
use hearth_base::gguf::MAX_NAME_BYTES;
use hearth_base::{During, Result, ensure, err};

use crate::enums::ggml_type;
use crate::types::llama_seq_id;

pub unsafe fn reference<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    // SAFETY: the pointer is NULL or points to a live value.
    unsafe { pointer.as_ref() }.ok_or_else(|| err!("{name} is NULL"))
}

pub unsafe fn mutable<'a, T>(pointer: *mut T, name: &str) -> Result<&'a mut T> {
    // SAFETY: the pointer is NULL or points to a live value that nothing else uses during the call.
    unsafe { pointer.as_mut() }.ok_or_else(|| err!("{name} is NULL"))
}

/// An array, which may be NULL only if it is empty.
pub unsafe fn slice<'a, T>(pointer: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    check_array(pointer, len, name)?;
    // SAFETY: the pointer is aligned and not NULL, and the caller vouches for the length.
    Ok(unsafe { std::slice::from_raw_parts(pointer, len) })
}

/// An array that will be copied, of which there may be at most `limit` elements.
pub unsafe fn list<'a, T>(pointer: *const T, len: usize, limit: usize, name: &str) -> Result<&'a [T]> {
    ensure!(len <= limit, "{name} has {len} entries; the limit is {limit}");
    // SAFETY: the caller's contract.
    unsafe { slice(pointer, len, name) }
}

/// An array to write to, which may be NULL only if it is empty.
pub unsafe fn slice_mut<'a, T>(pointer: *mut T, len: usize, name: &str) -> Result<&'a mut [T]> {
    if len == 0 {
        return Ok(&mut []);
    }
    check_array(pointer, len, name)?;
    // SAFETY: the pointer is aligned and not NULL, and the caller vouches for the length.
    Ok(unsafe { std::slice::from_raw_parts_mut(pointer, len) })
}

fn check_array<T>(pointer: *const T, len: usize, name: &str) -> Result<()> {
    ensure!(!pointer.is_null(), "{name} is NULL");
    ensure!(pointer.is_aligned(), "{name} is misaligned");
    ensure!(len <= isize::MAX as usize / size_of::<T>().max(1), "{name} cannot have {len} elements");
    Ok(())
}

/// The elements of a list before the first for which `is_end` holds. NULL is an empty list.
pub unsafe fn terminated<'a, T>(pointer: *const T, is_end: impl Fn(&T) -> bool) -> &'a [T] {
    if pointer.is_null() {
        return &[];
    }
    // SAFETY: the list has an end marker, and nothing past it is read.
    unsafe {
        let len = (0..).take_while(|&index| !is_end(&*pointer.add(index))).count();
        std::slice::from_raw_parts(pointer, len)
    }
}

pub unsafe fn c_str<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr> {
    ensure!(!pointer.is_null(), "{name} is NULL");
    // SAFETY: the string is not NULL and ends in NUL.
    Ok(unsafe { CStr::from_ptr(pointer) })
}

/// A string that names something. Names are copied and quoted freely, so their length is bounded.
pub unsafe fn short_str<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr> {
    // SAFETY: the caller's contract.
    let text = unsafe { c_str(pointer, name) }?;
    ensure!(text.count_bytes() <= MAX_NAME_BYTES, "{name} is longer than the limit of {MAX_NAME_BYTES} bytes");
    Ok(text)
}

/// A name in UTF-8.
pub unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's contract.
    unsafe { short_str(pointer, name) }?.to_str().during(|| name)
}

/// A file name: any bytes on Unix, UTF-8 elsewhere.
pub unsafe fn path(pointer: *const c_char, name: &str) -> Result<PathBuf> {
    // SAFETY: the caller's contract.
    let text = unsafe { short_str(pointer, name) }?;
    #[cfg(unix)]
    let text = <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(text.to_bytes());
    #[cfg(not(unix))]
    let text = text.to_str().during(|| name)?;
    Ok(text.into())
}

/// Runs `read` on the file behind a C stream, from the stream's position on.
pub unsafe fn with_stream<T>(stream: *mut libc::FILE, read: impl FnOnce(Source<'_>) -> Result<T>) -> Result<T> {
    ensure!(!stream.is_null(), "file is NULL");
    #[cfg(unix)]
    use libc::ftell;
    // Its `long` has 32 bits.
    #[cfg(windows)]
    unsafe extern "C" {
        #[link_name = "_ftelli64"]
        fn ftell(stream: *mut libc::FILE) -> i64;
    }
    // SAFETY: the stream is open.
    let (descriptor, position) = unsafe { (libc::fileno(stream), ftell(stream)) };
    ensure!(descriptor >= 0 && position >= 0, "the stream is not a regular file");
    #[cfg(unix)]
    // SAFETY: the descriptor stays open while it is duplicated.
    let borrowed = unsafe { std::os::fd::BorrowedFd::borrow_raw(descriptor) };
    #[cfg(windows)]
    // SAFETY: the handle stays open while it is duplicated.
    let borrowed = unsafe { std::os::windows::io::BorrowedHandle::borrow_raw(libc::get_osfhandle(descriptor) as _) };
    let file = File::from(borrowed.try_clone_to_owned().during(|| "cannot duplicate the file")?);
    // The duplicate shares its offset with the stream, which must find it where it was.
    let shared_offset = (&file).stream_position()?;
    let result = read(Source::File { file: &file, offset: position as usize });
    (&file).seek(SeekFrom::Start(shared_offset))?;
    result
}

pub fn sequence(id: llama_seq_id) -> Result<usize> {
    usize::try_from(id).ok().filter(|&seq| seq < MAX_SEQUENCES).ok_or_else(|| err!("there is no sequence {id}"))
}

pub fn tensor_type(id: ggml_type) -> Result<DType> {
    u32::try_from(id).ok().and_then(DType::from_id).ok_or_else(|| err!("{id} is not a tensor type"))
}

/// A length or an index, which must not be negative.
pub fn count(value: i32, name: &str) -> Result<usize> {
    value.try_into().map_err(|_| err!("{name} is {value}, which is negative"))
}

/// Like `snprintf`: writes as much of `text` as fits before a NUL, and returns the whole length.
pub unsafe fn write_text(text: &[u8], buffer: *mut c_char, size: usize) -> Result<i32> {
    // SAFETY: the buffer holds `size` bytes, and no more than that are taken.
    let buffer = unsafe { slice_mut(buffer.cast::<u8>(), size.min(text.len() + 1), "the buffer") }?;
    if let Some((end, start)) = buffer.split_last_mut() {
        start.copy_from_slice(&text[..start.len()]);
        *end = 0;
    }
    text.len().try_into().map_err(|_| err!("the text is longer than 2 GiB"))
}

#[cfg(test)]
mod tests {
    use std::ptr::{null, null_mut};

    use super::*;

    #[test]
    fn text_is_cut_to_the_buffer_and_always_terminated() {
        for (size, expected) in [(0, b"....."), (1, b"\0...."), (3, b"ab\0.."), (5, b"abc\0.")] {
            let mut buffer = *b".....";
            // SAFETY: `size` is within the buffer.
            assert_eq!(unsafe { write_text(b"abc", buffer.as_mut_ptr().cast(), size) }, Ok(3));
            assert_eq!(&buffer, expected);
        }
    }

    #[test]
    fn null_is_refused_by_name_unless_nothing_is_read() {
        // SAFETY: NULL is always allowed, and the last length is refused before it is used.
        unsafe {
            assert_eq!(slice(null::<f32>(), 0, "data"), Ok(&[][..]));
            assert_eq!(slice(null::<f32>(), 1, "data"), Err(err!("data is NULL")));
            assert_eq!(write_text(b"abc", null_mut(), 0), Ok(3));
            assert!(write_text(b"abc", null_mut(), 4).is_err());
            assert!(slice(&0f32, usize::MAX, "data").is_err());
        }
    }
}
