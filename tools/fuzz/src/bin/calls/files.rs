//! The steps of `pinned_read_files` and `pinned_write_files`.

use crate::arguments::{Arguments, MIB, init};
use crate::memory::Stretch;
use crate::model::{Model, Waits};
use pinned::ffi::*;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

type FileCall = unsafe extern "C" fn(
    *mut pinned_copier_t,
    *const pinned_file_copy_t,
    usize,
    *const pinned_file_options_t,
    pinned_stream_t,
) -> pinned_status_t;

/// One entry of a list. Its memory's noise is what both of its ends should hold in the end.
#[derive(Clone, Copy, Debug)]
struct Entry {
    memory: Stretch,
    is_on_gpu: bool,
    file: usize,
    offset: usize,
}

/// The files of a list, each with what it should hold once every entry is in it.
type Files = [(File, Vec<u8>); 2];

impl Model<'_> {
    /// Returns entries that overlap neither in memory nor in a file, in any order.
    unsafe fn pick_entries(&mut self) -> (Vec<Entry>, Files) {
        let mut files: Files = std::array::from_fn(|_| (pinned_fuzz::scratch_file(), Vec::new()));
        let mut entries = Vec::<Entry>::new();
        for _ in 0..self.dice.below(10) {
            let (host, is_on_gpu, file) = (self.host_range(), !self.dice.one_in(3), self.dice.below(files.len()));
            let host = host.part(0, host.size.min(2 * MIB));
            let Some(memory) = (if is_on_gpu { self.device_range(host) } else { Some(host) }) else { continue };
            if entries.iter().any(|other| other.memory.overlaps(memory)) {
                continue;
            }
            let contents = &mut files[file].1;
            let offset = contents.len() + self.dice.pick(&[0, 0, 0, 1, 4096, 100_000]);
            if memory.size > 0 {
                contents.resize(offset + memory.size, 0);
                Stretch { address: contents[offset..].as_mut_ptr() as usize, ..memory }.fill();
            }
            entries.insert(self.dice.below(entries.len() + 1), Entry { memory, is_on_gpu, file, offset });
        }
        self.note(&entries);
        (entries, files)
    }

    /// Makes the call, at times with a bad entry or a callback that cancels. Tells whether every entry was copied.
    unsafe fn copy_files(&mut self, call: FileCall, entries: &[Entry], files: &Files, lane: usize) -> bool {
        let describe = |entry: &Entry| pinned_file_copy_t {
            memory: entry.memory.address as _,
            size: entry.memory.size,
            offset: entry.offset as u64,
            fd: files[entry.file].0.as_raw_fd(),
            reserved: 0,
        };
        let mut copies: Vec<_> = entries.iter().map(describe).collect();
        let bad = copies.iter_mut().rfind(|copy| copy.size > 0).filter(|_| self.dice.one_in(16));
        let is_bad = bad.is_some();
        if let Some(copy) = bad {
            match self.dice.below(4) {
                0 => copy.memory = std::ptr::null_mut(),
                1 => copy.size = usize::MAX,
                2 => copy.offset = u64::MAX,
                _ => copy.fd = -1,
            }
        }
        let mut options: pinned_file_options_t = init();
        (options.progress, options.progress_data) = self.dice.progress();
        options.flags = self.dice.pick(&[0, 0, PINNED_DROP_CACHE]);
        let (copier, stream) = (self.copier, self.lanes[lane].stream as _);
        let status = self.call(Waits::Maybe, || call(copier, copies.as_ptr(), copies.len(), &options, stream));
        let is_capturing = self.lanes[lane].capture.is_some();
        match status {
            PINNED_OK => assert!(!is_bad && (!is_capturing || self.shaken || copies.iter().all(|copy| copy.size == 0))),
            PINNED_ERR_INVALID_ARGUMENT if is_bad => {}
            PINNED_ERR_CANCELLED if options.progress.is_some() => {}
            PINNED_ERR_UNSUPPORTED if is_capturing => {}
            _ => assert!(self.shaken, "a sound list of files gave status {status}"),
        }
        status == PINNED_OK
    }

    pub unsafe fn read_files(&mut self, lane: usize) {
        let (mut entries, files) = self.pick_entries();
        entries.retain(|entry| entry.is_on_gpu || self.clear_for_overwriting(entry.memory));
        files.iter().for_each(|(file, contents)| file.write_all_at(contents, 0).unwrap());
        entries.iter().for_each(|entry| (entry.memory.address as *mut u8).write_bytes(0, entry.memory.size));
        let done = self.copy_files(pinned_read_files, &entries, &files, lane);
        for Entry { memory, is_on_gpu, .. } in entries {
            if is_on_gpu {
                self.lanes[lane].expected.extend(done.then_some(memory));
            } else {
                assert!(!done || memory.is_intact(), "a read brought wrong bytes to {memory:x?}");
                memory.fill();
            }
        }
    }

    pub unsafe fn write_files(&mut self, lane: usize) {
        let (entries, files) = self.pick_entries();
        entries.iter().for_each(|entry| entry.memory.fill());
        if self.copy_files(pinned_write_files, &entries, &files, lane) {
            for (file, contents) in &files {
                let mut written = vec![0; file.metadata().unwrap().len() as usize];
                file.read_exact_at(&mut written, 0).unwrap();
                assert!(written == *contents, "a file got wrong bytes");
            }
        }
    }
}
