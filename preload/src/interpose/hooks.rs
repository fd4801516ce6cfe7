//! Every driver call that we wrap. A suffix of `_ptds` or `_ptsz` marks the form for a per-thread default stream.

use super::hook::{Hook, hooks};
use crate::copies::Direction::{Down, Up};
use crate::copies::{self, Batch, BatchAttributes, Copy2d, Order};
use crate::driver::{Code, SUCCESS, Stream};
use crate::loader::Address;
use crate::memory;
use std::ffi::{CStr, c_char};

hooks! {
    11030 cuGetProcAddress(name: *const c_char, out: *mut Address, version: i32, flags: u64)
        |next| wrap_proc_address(next(), name, out, version, flags);
    12000 cuGetProcAddress_v2(name: *const c_char, out: *mut Address, version: i32, flags: u64, result: usize)
        |next| wrap_proc_address(next(), name, out, version, flags);

    2020 cuMemHostAlloc(out: *mut usize, size: usize, flags: u32) |next| memory::allocate(out, size, flags, next);
    3020 cuMemAllocHost_v2(out: *mut usize, size: usize) |next| memory::allocate(out, size, 0, next);
    2000 cuMemFreeHost(block: usize) |next| memory::free(block, next);
    6050 cuMemHostRegister_v2(start: usize, size: usize, flags: u32) |next| memory::register(start, size, flags, next);
    4000 cuMemHostUnregister(start: usize) |next| memory::unregister(start, next);
    2030 cuMemHostGetFlags(out: *mut u32, address: usize) |next| memory::correct_flags(next(), out, address);

    4000 cuCtxDestroy_v2(context: usize) |next| memory::end_context(next);
    11000 cuDevicePrimaryCtxRelease_v2(device: i32) |next| memory::end_context(next);
    11000 cuDevicePrimaryCtxReset_v2(device: i32) |next| memory::end_context(next);

    3020 cuMemcpyHtoD_v2(to: usize, from: usize, len: usize)
        |next| copies::linear(to, from, len, Some(Up), Order::BLOCKING, next);
    7000 cuMemcpyHtoD_v2_ptds(to: usize, from: usize, len: usize)
        |next| copies::linear(to, from, len, Some(Up), Order::BLOCKING.per_thread(), next);
    3020 cuMemcpyHtoDAsync_v2(to: usize, from: usize, len: usize, stream: Stream)
        |next| copies::linear(to, from, len, Some(Up), Order::on(stream), next);
    7000 cuMemcpyHtoDAsync_v2_ptsz(to: usize, from: usize, len: usize, stream: Stream)
        |next| copies::linear(to, from, len, Some(Up), Order::on(stream).per_thread(), next);

    3020 cuMemcpyDtoH_v2(to: usize, from: usize, len: usize)
        |next| copies::linear(to, from, len, Some(Down), Order::BLOCKING, next);
    7000 cuMemcpyDtoH_v2_ptds(to: usize, from: usize, len: usize)
        |next| copies::linear(to, from, len, Some(Down), Order::BLOCKING.per_thread(), next);
    3020 cuMemcpyDtoHAsync_v2(to: usize, from: usize, len: usize, stream: Stream)
        |next| copies::linear(to, from, len, Some(Down), Order::on(stream), next);
    7000 cuMemcpyDtoHAsync_v2_ptsz(to: usize, from: usize, len: usize, stream: Stream)
        |next| copies::linear(to, from, len, Some(Down), Order::on(stream).per_thread(), next);

    4000 cuMemcpy(to: usize, from: usize, len: usize) |next| copies::linear(to, from, len, None, Order::BLOCKING, next);
    7000 cuMemcpy_ptds(to: usize, from: usize, len: usize)
        |next| copies::linear(to, from, len, None, Order::BLOCKING.per_thread(), next);
    4000 cuMemcpyAsync(to: usize, from: usize, len: usize, stream: Stream)
        |next| copies::linear(to, from, len, None, Order::on(stream), next);
    7000 cuMemcpyAsync_ptsz(to: usize, from: usize, len: usize, stream: Stream)
        |next| copies::linear(to, from, len, None, Order::on(stream).per_thread(), next);

    3020 cuMemcpy2D_v2(copy: *const Copy2d) |next| copies::rows(copy, Order::BLOCKING, next);
    7000 cuMemcpy2D_v2_ptds(copy: *const Copy2d) |next| copies::rows(copy, Order::BLOCKING.per_thread(), next);
    3020 cuMemcpy2DUnaligned_v2(copy: *const Copy2d) |next| copies::rows(copy, Order::BLOCKING, next);
    7000 cuMemcpy2DUnaligned_v2_ptds(copy: *const Copy2d) |next| copies::rows(copy, Order::BLOCKING.per_thread(), next);
    3020 cuMemcpy2DAsync_v2(copy: *const Copy2d, stream: Stream) |next| copies::rows(copy, Order::on(stream), next);
    7000 cuMemcpy2DAsync_v2_ptsz(copy: *const Copy2d, stream: Stream)
        |next| copies::rows(copy, Order::on(stream).per_thread(), next);

    12080 cuMemcpyBatchAsync(
        to: *const usize, from: *const usize, sizes: *const usize, count: usize, attributes: *const BatchAttributes,
        firsts: *const usize, runs: usize, failed: *mut usize, stream: Stream
    ) |next| copies::batch(Batch { to, from, sizes, count, attributes, firsts, runs }, failed, stream, next);
    12080 cuMemcpyBatchAsync_ptsz(
        to: *const usize, from: *const usize, sizes: *const usize, count: usize, attributes: *const BatchAttributes,
        firsts: *const usize, runs: usize, failed: *mut usize, stream: Stream
    ) |next| copies::batch(Batch { to, from, sizes, count, attributes, firsts, runs }, failed, stream, next);
    13000 cuMemcpyBatchAsync_v2(
        to: *const usize, from: *const usize, sizes: *const usize, count: usize, attributes: *const BatchAttributes,
        firsts: *const usize, runs: usize, stream: Stream
    ) |next| copies::batch(Batch { to, from, sizes, count, attributes, firsts, runs }, &mut 0, stream, next);
    13000 cuMemcpyBatchAsync_v2_ptsz(
        to: *const usize, from: *const usize, sizes: *const usize, count: usize, attributes: *const BatchAttributes,
        firsts: *const usize, runs: usize, stream: Stream
    ) |next| copies::batch(Batch { to, from, sizes, count, attributes, firsts, runs }, &mut 0, stream, next);
}

/// Replaces what `cuGetProcAddress` has found, if it is a call that we wrap.
///
/// # Safety
/// The arguments are those of a call that has returned `code`.
unsafe fn wrap_proc_address(code: Code, name: *const c_char, out: *mut Address, version: i32, flags: u64) -> Code {
    if code != SUCCESS {
        return code;
    }
    // SAFETY: the driver has accepted both pointers.
    let (name, found) = unsafe { (CStr::from_ptr(name), &mut *out) };
    if !found.is_null()
        && let Some(hook) = HOOKS.iter().find(|hook| hook.is_named_by(name, version, flags))
    {
        *found = hook.wrap(*found);
    }
    code
}
