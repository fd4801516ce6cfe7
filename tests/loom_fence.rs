//! Checks the interleavings of recording and polling events. The library's source file is compiled here against loom.

#[allow(dead_code)]
#[path = "../src/fence/event_queue.rs"]
mod event_queue;

/// What that file imports from the library.
mod base {
    pub mod sync {
        pub trait Unpoisoned<T> {
            fn unpoisoned(self) -> T;
        }

        impl<T> Unpoisoned<T> for std::sync::LockResult<T> {
            fn unpoisoned(self) -> T {
                self.unwrap_or_else(std::sync::PoisonError::into_inner)
            }
        }

        pub mod checked {
            pub use loom::sync::Mutex;
            pub use loom::sync::atomic::{AtomicBool, AtomicU64};
        }
    }
}

use event_queue::EventQueue;
use loom::sync::{Arc, Mutex};

/// A stream that stops after its second event.
struct Stream {
    queue: EventQueue<usize>,
    /// For each event, the number under which it was last recorded.
    numbers: Mutex<[u64; 4]>,
}

impl Stream {
    fn poll(&self) {
        self.queue.poll(|event| Ok::<_, ()>(self.numbers.lock().unwrap()[event] <= 2)).unwrap();
    }
}

#[test]
fn a_poll_never_runs_ahead_of_the_stream_even_if_events_are_recycled() {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(|| {
        let stream = Arc::new(Stream { queue: EventQueue::new(), numbers: Mutex::new([1, 2, 0, 0]) });
        for event in [0, 1] {
            stream.queue.reserve(event);
            stream.queue.count_record();
        }
        let shared = stream.clone();
        let poller = loom::thread::spawn(move || shared.poll());
        let mut reserved = Vec::new();
        for (number, new_event) in [(3, 2), (4, 3)] {
            if reserved.is_empty() {
                stream.queue.reserve_recycled(&mut reserved);
            }
            let event = reserved.pop().unwrap_or_else(|| {
                stream.queue.reserve(new_event);
                new_event
            });
            stream.numbers.lock().unwrap()[event] = number;
            assert_eq!(stream.queue.count_record(), number);
            stream.poll();
        }
        poller.join().unwrap();
        assert_eq!((stream.queue.completed(), stream.queue.recorded()), (2, 4));
    });
}
