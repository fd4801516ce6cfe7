use crate::support::*;
use pinned::{Buffer, ErrorKind::*, Rows};

const LEN: usize = MIB / 2;
const ROWS: Rows = Rows { from: 7, from_pitch: 1000, to: 3, to_pitch: 701, width: 600, height: 500 };

/// Returns zeroes, with `rows` of `source` copied into them.
fn copied(source: &[u32], rows: Rows) -> Vec<u32> {
    let mut target = vec![0; LEN];
    for row in 0..rows.height {
        let from = &source[rows.from + row * rows.from_pitch..][..rows.width];
        target[rows.to + row * rows.to_pitch..][..rows.width].copy_from_slice(from);
    }
    target
}

#[test]
#[ignore = "needs CUDA"]
fn rows_of_a_buffer_are_queued_and_the_cpu_waits_for_them() -> Outcome {
    let ((stream, copier, mut on_gpu), elements) = (setting(LEN), pattern(LEN, 1));
    let (mut buffer, mut back) = (Buffer::from_slice(&elements)?, Buffer::zeroed(LEN)?);
    let hold = HoldUp::new(&stream);
    copier.upload_2d(&buffer, &mut on_gpu, ROWS, &stream)?;
    hold.end_soon();
    buffer.as_mut_slice()?.fill(0);
    let uploaded = copier.download_vec(&on_gpu, &stream)?;
    assert!(uploaded == copied(&elements, ROWS));

    let hold = HoldUp::new(&stream);
    copier.download_2d(&on_gpu, &mut back, ROWS, &stream)?;
    hold.end_soon();
    assert!(back.as_slice()? == copied(&uploaded, ROWS));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn rows_of_a_slice_are_finished_with_on_return_even_if_it_is_pinned() -> Outcome {
    let (stream, copier, mut on_gpu) = setting(LEN);
    let (mut pageable, mut pinned) = (vec![0; LEN], Buffer::zeroed(LEN)?);
    for (seed, slice) in [(1, &mut pageable[..]), (2, pinned.as_mut_slice()?)] {
        let (elements, uploaded) = (pattern(LEN, seed), copied(&pattern(LEN, seed), ROWS));
        slice.copy_from_slice(&elements);
        HoldUp::new(&stream).end_soon();
        copier.upload_slice_2d(slice, &mut on_gpu, ROWS, &stream)?;
        slice.fill(0);
        assert!(copier.download_vec(&on_gpu, &stream)? == uploaded);
        HoldUp::new(&stream).end_soon();
        copier.download_slice_2d(&on_gpu, slice, ROWS, &stream)?;
        assert!(slice.to_vec() == copied(&uploaded, ROWS));
    }
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn rows_that_overlap_or_leave_either_end_are_refused() -> Outcome {
    let ((stream, copier, mut on_gpu), elements) = (setting(10), pattern(10, 1));
    let fitting = Rows { from: 0, from_pitch: 4, to: 2, to_pitch: 3, width: 2, height: 3 };
    let mut upload = |rows| copier.upload_slice_2d(&elements, &mut on_gpu, rows, &stream);
    for (rows, words) in [
        (Rows { from: 1, ..fitting }, "ends at element 11, but the source has 10"),
        (Rows { to: 3, ..fitting }, "ends at element 11, but the destination has 10"),
        (Rows { to_pitch: 1, ..fitting }, "the destination's pitch is 1"),
        (Rows { from_pitch: 1 << 63, ..fitting }, "the source has 10"),
        (Rows { from: usize::MAX, from_pitch: usize::MAX, width: usize::MAX, height: usize::MAX, ..fitting }, "source"),
    ] {
        assert_fails(upload(rows), InvalidArgument, words);
    }
    upload(Rows { from: usize::MAX, height: 0, ..fitting })?;
    upload(Rows { from_pitch: usize::MAX, to: 0, to_pitch: 0, height: 1, ..fitting })?;
    upload(fitting)?;
    let expected = [Some(0), Some(1), Some(0), Some(1), None, Some(4), Some(5), None, Some(8), Some(9)];
    assert_eq!(copier.download_vec(&on_gpu, &stream)?, expected.map(|index| index.map_or(0, |index| elements[index])));
    Ok(())
}

#[test]
#[ignore = "needs CUDA"]
fn a_graph_captures_rows_of_a_buffer_but_not_of_a_slice() -> Outcome {
    let ((stream, copier, mut on_gpu), buffer) = (setting(LEN), Buffer::from_slice(&pattern(LEN, 1))?);
    stream.synchronize()?;
    begin_capture(&stream);
    let refused = copier.upload_slice_2d(buffer.as_slice()?, &mut on_gpu, ROWS, &stream);
    assert_fails(refused, Unsupported, "outlive the borrow");
    copier.upload_2d(&buffer, &mut on_gpu, ROWS, &stream)?;
    let graph = end_capture(&stream);
    drop(buffer);
    graph.launch()?;
    assert!(copier.download_vec(&on_gpu, &stream)? == copied(&pattern(LEN, 1), ROWS));
    Ok(())
}
