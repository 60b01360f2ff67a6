use wastenot_io::RECORD_ALIGN;
use wastenot_io::pages::Pages;

#[test]
fn pages_are_zeroed_aligned_and_as_long_as_asked() {
    for (bytes, align) in
        [(0, RECORD_ALIGN), (1, RECORD_ALIGN), (50_000, RECORD_ALIGN), ((2 << 20) + 1, 2 << 20)]
    {
        let mut pages = Pages::new(bytes).unwrap();
        assert_eq!((pages.len(), pages.as_ptr().addr() % align), (bytes, 0));
        assert!(pages.iter().all(|&byte| byte == 0));
        pages.fill(7);
        assert!(pages.iter().all(|&byte| byte == 7));
    }
}

#[test]
fn an_impossible_size_is_an_error() {
    for bytes in [usize::MAX, usize::MAX / 2, usize::MAX / 4] {
        assert!(Pages::new(bytes).is_err());
    }
}

/// Whether any page of this mapped range is in RAM.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub fn any_resident(start: *const u8, bytes: usize) -> bool {
    let mut flags = vec![0; bytes.div_ceil(4096)];
    // SAFETY: there is a flag for every page, and the range itself is not touched.
    assert_eq!(unsafe { libc::mincore(start.cast_mut().cast(), bytes, flags.as_mut_ptr()) }, 0);
    flags.iter().any(|flag| flag & 1 == 1)
}

#[test]
#[cfg(target_os = "linux")]
fn pages_take_memory_only_when_touched() {
    let mut pages = Pages::new(64 << 20).unwrap();
    pages[0] = 1;
    let (touched, untouched) = pages.split_at(32 << 20);
    assert!(any_resident(touched.as_ptr(), touched.len()));
    assert!(!any_resident(untouched.as_ptr(), untouched.len()));
}
