use crate::support::*;
use pinned::bytemuck::cast_slice;
use pinned::{Buffer, ErrorKind::*, FileOptions, FileRead, FileWrite};
use std::fs::File;
use std::io::{Read, Write};
use std::ops::ControlFlow::{Break, Continue};
use std::panic::{self, AssertUnwindSafe};

const LEN: usize = MIB / 4;

fn file_of(elements: &[u32]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(cast_slice(elements)).unwrap();
    file
}

#[test]
#[ignore = "needs CUDA"]
fn one_call_fills_tensors_of_any_type_and_place_from_several_files() -> Outcome {
    let (stream, copier, mut arena) = setting(LEN);
    let (first, second) = (pattern(LEN, 1), pattern(LEN, 2));
    let files = [file_of(&first), file_of(&second)];
    assert_fails(arena.view_mut(..)?.split_at(LEN + 1), InvalidArgument, "not a range");
    let (mut head, mut tail) = arena.view_mut(..)?.split_at(100)?;
    let (mut cudarcs, mut pageable, mut pinned) =
        (stream.alloc_zeros::<u8>(9)?, [0u16; 6], Buffer::<u32>::zeroed(LEN)?);
    let reads = [
        FileRead::device(&files[1], 400, &mut tail),
        FileRead::device(&files[0], 0, &mut head),
        FileRead::device(&files[0], 3, &mut cudarcs),
        FileRead::host(&files[1], 8, &mut pageable),
        FileRead::host(&files[0], 0, pinned.as_mut_slice()?),
        FileRead::host::<u64>(&files[0], 0, &mut []),
    ];
    copier.read_files(reads, FileOptions::new(), &stream)?;
    assert!(pinned.as_slice()? == first && pageable == cast_slice::<_, u16>(&second[2..5]));
    assert!(copier.download_vec(&arena, &stream)? == [&first[..100], &second[100..]].concat());
    assert_eq!(stream.clone_dtoh(&cudarcs)?, cast_slice::<_, u8>(&first)[3..12]);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn one_call_saves_tensors_after_the_work_that_makes_them() -> Outcome {
    let ((stream, copier, mut on_gpu), elements) = (setting(LEN), pattern(LEN, 1));
    let (files, buffer) = ([file_of(&[]), file_of(&[])], Buffer::from_slice(&elements)?);
    let (other, mut cudarcs) = (stream.context().new_stream()?, stream.alloc_zeros::<u32>(LEN)?);
    copier.upload(&buffer, &mut on_gpu, &stream)?;
    HoldUp::new(&other).end_soon();
    copier.upload(&buffer, &mut cudarcs, &other)?;
    let writes = [
        FileWrite::device(&files[0], 3, &on_gpu),
        FileWrite::host(&files[0], 0, b"abc"),
        FileWrite::device(&files[1], 0, &cudarcs),
    ];
    copier.write_files(writes, FileOptions::new().drop_cache(), &stream)?;
    for (mut file, header) in files.iter().zip([&b"abc"[..], b""]) {
        let mut saved = Vec::new();
        file.read_to_end(&mut saved)?;
        assert!(saved == [header, cast_slice(&elements)].concat());
    }
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn cudarc_orders_its_own_work_after_a_read_of_files() -> Outcome {
    let ((stream, copier, _), file) = (setting(0), file_of(&pattern(LEN, 1)));
    let (other, mut on_gpu) = (stream.context().new_stream()?, stream.alloc_zeros::<u32>(LEN)?);
    HoldUp::new(&stream).end_soon();
    copier.read_files([FileRead::device(&file, 0, &mut on_gpu)], FileOptions::new(), &stream)?;
    assert!(other.clone_dtoh(&on_gpu)? == pattern(LEN, 1));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_bad_entry_or_a_capture_is_refused_before_anything_is_read() -> Outcome {
    let ((stream, copier, mut on_gpu), file, mut host) = (setting(4), file_of(&[1; 4]), [0u32; 4]);
    let reads = [FileRead::host(&file, 0, &mut host), FileRead::device(&file, 1, &mut on_gpu)];
    assert_fails(copier.read_files(reads, FileOptions::new(), &stream), Io, "copies[1]");
    let writes = [FileWrite::host(&file, 0, &host), FileWrite::device(&file, 15, &on_gpu)];
    assert_fails(copier.write_files(writes, FileOptions::new(), &stream), InvalidArgument, "overlap");

    begin_capture(&stream);
    let refused = copier.read_files([FileRead::host(&file, 0, &mut host)], FileOptions::new(), &stream);
    assert_fails(refused, Unsupported, "cannot capture");
    end_capture(&stream);
    assert_eq!(host, [0; 4]);
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_closure_sees_the_progress_and_can_cancel() -> Outcome {
    let ((stream, copier, mut on_gpu), file, mut seen) = (setting(LEN), file_of(&pattern(LEN, 1)), Vec::new());
    let options = FileOptions::new().progress(|done, total| {
        seen.push((done, total));
        Continue(())
    });
    copier.read_files([FileRead::device(&file, 0, &mut on_gpu)], options, &stream)?;
    assert_eq!((seen[0], seen[seen.len() - 1]), ((0, MIB as u64), (MIB as u64, MIB as u64)));

    let (empty, cancel) = (file_of(&[]), FileOptions::new().progress(|_, _| Break(())));
    let outcome = copier.write_files([FileWrite::device(&empty, 0, &on_gpu)], cancel, &stream);
    assert_fails(outcome, Cancelled, "bytes were done");
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_panic_in_progress_reaches_the_caller_and_leaves_the_copier_usable() -> Outcome {
    let ((stream, copier, mut on_gpu), elements) = (setting(8 * LEN), pattern(8 * LEN, 1));
    let (file, mut host) = (file_of(&elements), vec![0u32; 8 * LEN]);
    let mut read = |options| {
        copier.read_files(
            [FileRead::host(&file, 0, &mut host), FileRead::device(&file, 0, &mut on_gpu)],
            options,
            &stream,
        )
    };
    for from in [0, 1, 16 * MIB as u64] {
        // Unlike `panic!`, this prints nothing.
        let options = FileOptions::new()
            .progress(move |done, _| if done >= from { panic::resume_unwind(Box::new(from)) } else { Continue(()) });
        let payload = panic::catch_unwind(AssertUnwindSafe(|| read(options))).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&from));
    }
    read(FileOptions::new())?;
    assert!(host == elements && copier.download_vec(&on_gpu, &stream)? == elements);
    Ok(())
}
