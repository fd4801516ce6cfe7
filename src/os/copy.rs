//! Copying on the CPU, with ordinary or non-temporal stores.

/// Non-temporal stores end with a fence, which costs more than they save on fewer bytes than this.
const MIN_STREAMED: usize = 4096;
/// The size of a cache line.
const LINE: usize = 64;

/// A copy of `height` rows of `width` bytes.
#[derive(Clone, Copy)]
pub struct Rows {
    pub to: usize,
    pub to_pitch: usize,
    pub from: usize,
    pub from_pitch: usize,
    pub width: usize,
    pub height: usize,
}

impl Rows {
    pub fn single(to: usize, from: usize, len: usize) -> Self {
        Self { to, to_pitch: 0, from, from_pitch: 0, width: len, height: 1 }
    }
}

/// Copies `len` bytes. With `streaming`, it uses non-temporal stores where the processor has them. They bypass the
/// caches, so the destination is not read first.
///
/// # Safety
/// `from` is readable and `to` is writable for `len` bytes, the two do not overlap, and nobody else uses `to`.
pub unsafe fn copy(to: usize, from: usize, len: usize, streaming: bool) {
    // SAFETY: passed on to the caller.
    unsafe { copy_each_row(Rows::single(to, from, len), streaming) }
}

/// Like [`copy`], for each row. It streams only where that pays.
///
/// # Safety
/// As for [`copy`], for each row.
pub unsafe fn copy_rows(rows: Rows, streaming: bool) {
    // A line that two rows share gets ordinary stores, which have to read it first.
    let has_whole_lines = (rows.to | rows.to_pitch | rows.width).is_multiple_of(LINE);
    let pays = rows.width >= MIN_STREAMED || (has_whole_lines && rows.width * rows.height >= MIN_STREAMED);
    // SAFETY: passed on to the caller.
    unsafe { copy_each_row(rows, streaming && pays) }
}

/// # Safety
/// As for [`copy`], for each row.
unsafe fn copy_each_row(rows: Rows, streaming: bool) {
    #[cfg(target_arch = "x86_64")]
    if streaming && is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX, and the rest is passed on to the caller.
        return unsafe { stream_rows(rows) };
    }
    let _ = streaming;
    for row in 0..rows.height {
        // SAFETY: passed on to the caller.
        unsafe { copy_plainly(rows.to + row * rows.to_pitch, rows.from + row * rows.from_pitch, rows.width) };
    }
}

/// # Safety
/// As for [`copy`].
unsafe fn copy_plainly(to: usize, from: usize, len: usize) {
    if len > 0 {
        // SAFETY: passed on to the caller.
        unsafe { std::ptr::copy_nonoverlapping(from as *const u8, to as *mut u8, len) };
    }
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

/// # Safety
/// As for [`copy`], for each row.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_rows(Rows { to, to_pitch, from, from_pitch, width, height }: Rows) {
    use std::arch::x86_64::{__m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};
    for (to, from) in (0..height).map(|row| (to + row * to_pitch, from + row * from_pitch)) {
        let head = (to.next_multiple_of(LINE) - to).min(width);
        let tail = width - (width - head) % LINE;
        // SAFETY: the head, the lines and the tail are parts of the row, and the lines are aligned at `to`.
        unsafe {
            copy_plainly(to, from, head);
            for offset in (head..tail).step_by(LINE) {
                let (to, from) = ((to + offset) as *mut __m256i, (from + offset) as *const __m256i);
                let halves = [_mm256_loadu_si256(from), _mm256_loadu_si256(from.add(1))];
                _mm256_stream_si256(to, halves[0]);
                _mm256_stream_si256(to.add(1), halves[1]);
            }
            copy_plainly(to + tail, from + tail, width - tail);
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
