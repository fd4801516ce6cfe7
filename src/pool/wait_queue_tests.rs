//! These are apart from `wait_queue.rs`, which `tests/loom.rs` compiles against primitives that work only in a model.

use super::wait_queue::WaitQueue;

#[test]
fn only_the_first_waiter_is_granted_and_only_while_it_sleeps() {
    let mut queue = WaitQueue::<usize, &str>::new();
    let (first, second) = (queue.join(), queue.join());
    assert_eq!([Some(&first), Some(&second), None].map(|waiter| queue.ahead_of(waiter)), [0, 1, 2]);
    queue.before_sleep(&second, 1);
    assert_eq!(queue.first_request(), None);

    queue.before_sleep(&first, 100);
    assert_eq!(queue.first_request(), Some(100));
    queue.grant_first("large");
    assert_eq!((queue.ahead_of(Some(&second)), queue.first_request()), (0, Some(1)));
    assert_eq!((queue.after_sleep(&second), queue.after_sleep(&first)), (None, Some("large")));
}

#[test]
fn a_waiter_that_gives_up_lets_the_next_be_first() {
    let mut queue = WaitQueue::<usize, ()>::new();
    let (first, second) = (queue.join(), queue.join());
    queue.leave(&first);
    assert_eq!(queue.ahead_of(Some(&second)), 0);
    queue.leave(&second);
    assert!(queue.is_empty());
}
