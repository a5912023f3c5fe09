//! Queries the dynamic loader about the libraries that this process has loaded.

/// Returns the path of the library that contains `function`, for an error message.
pub fn get_library_path(#[cfg_attr(not(unix), expect(unused))] function: *const ()) -> String {
    // SAFETY: `dladdr` accepts any address. On success it has initialized `info`, whose `dli_fname`
    // is a C string that is valid while the library is loaded.
    #[cfg(unix)]
    unsafe {
        let mut info = std::mem::MaybeUninit::uninit();
        if libc::dladdr(function.cast(), info.as_mut_ptr()) != 0 {
            let name = std::ffi::CStr::from_ptr(info.assume_init().dli_fname).to_string_lossy();
            // A relative entry in the library search path gives a relative name.
            let path = std::path::absolute(&*name);
            return path.map_or(name.into_owned(), |path| path.display().to_string());
        }
    }
    "an unknown file".into()
}
