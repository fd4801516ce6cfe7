//! Copying on the CPU, with ordinary or non-temporal stores.

/// Copies `len` bytes. With `streaming`, it uses non-temporal stores where the processor has them. They bypass the
/// caches, so the destination is not read first.
///
/// # Safety
/// `from` is readable and `to` is writable for `len` bytes, the two do not overlap, and nobody else uses `to`.
pub unsafe fn copy(to: usize, from: usize, len: usize, streaming: bool) {
    // SAFETY: these are parts of the caller's ranges.
    let plain = |start: usize, end: usize| unsafe {
        std::ptr::copy_nonoverlapping((from + start) as *const u8, (to + start) as *mut u8, end - start);
    };
    #[cfg(target_arch = "x86_64")]
    if streaming && is_x86_feature_detected!("avx") {
        let head = (to.next_multiple_of(LINE) - to).min(len);
        let tail = len - (len - head) % LINE;
        plain(0, head);
        // SAFETY: the processor has AVX, and these are whole lines of the caller's ranges.
        unsafe { stream_lines(to + head, from + head, tail - head) };
        return plain(tail, len);
    }
    let _ = streaming;
    plain(0, len);
}

/// Starts loading `value` into the caches.
#[inline]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has it, and it changes nothing.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(std::ptr::from_ref(value).cast());
    }
    let _ = value;
}

/// The size of a cache line.
#[cfg(target_arch = "x86_64")]
const LINE: usize = 64;

/// # Safety
/// As for [`copy`], and `to` and `len` are multiples of [`LINE`].
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_lines(to: usize, from: usize, len: usize) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    for offset in (0..len).step_by(LINE) {
        let (to, from) = ((to + offset) as *mut __m256i, (from + offset) as *const __m256i);
        // SAFETY: the line is in both ranges, and `to` is aligned.
        unsafe {
            let halves = [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))];
            _mm256_stream_si256(to, halves[0]);
            _mm256_stream_si256(to.add(1), halves[1]);
        }
    }
    // Non-temporal stores are weakly ordered. Without this, a later release store could become visible before them.
    #[allow(unused_unsafe, reason = "Rust 1.88 needs it")]
    // SAFETY: every x86-64 processor has it.
    unsafe {
        _mm_sfence();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_alignment_and_length_is_copied_exactly() {
        let source: Vec<u8> = (0..400).map(|i| (i % 251 + 1) as u8).collect();
        for (to, len) in (0..70).flat_map(|to| (0..200).map(move |len| (to, len))) {
            let (mut target, from) = (vec![0u8; 300], to * 7 % 64);
            // SAFETY: both ranges lie in their vectors.
            unsafe { super::copy(target.as_mut_ptr() as usize + to, source.as_ptr() as usize + from, len, true) };
            assert_eq!(target[to..to + len], source[from..from + len]);
            assert!(target[..to].iter().chain(&target[to + len..]).all(|&byte| byte == 0));
        }
    }
}
