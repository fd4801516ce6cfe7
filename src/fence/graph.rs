//! Tracking the lifetime of captured graphs, with one CUDA user object for each capture.
//!
//! The driver keeps some memory for every user object, even after its graph is gone, and launches slow down as a graph
//! gathers them. So all uses in one capture share one, whichever thread or stream they come from.
//!
//! The key is the capture's id, which is never reused. A graph's handle would not do: the driver reuses it once the
//! graph is destroyed, while an executable may keep the old user object alive. A second capture into the same graph
//! gets a second user object.

use crate::base::error::Result;
use crate::base::sync::Unpoisoned;
use crate::driver::Stream;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Acquire};
use std::sync::{Arc, Mutex};

/// The lock is held while a user object is created, so that no thread relies on one that its graph has not retained.
/// Only calls on a capturing stream take it.
static GRAPHS: Mutex<Graphs> = Mutex::new(Graphs::new());

#[derive(Clone)]
pub struct Graph {
    capture_id: u64,
    /// Set by the user object's destructor.
    destroyed: Arc<AtomicBool>,
}

impl Graph {
    /// Returns the graph that `stream` is capturing, or `None` if the capture has ended or failed.
    pub(super) fn captured_by(stream: Stream) -> Result<Option<Self>> {
        let Some(capture) = stream.active_capture()? else { return Ok(None) };
        GRAPHS.lock().unpoisoned().get_or_insert(capture.id(), || capture.watch_graph()).map(Some)
    }

    pub(super) fn new(capture_id: u64, destroyed: Arc<AtomicBool>) -> Self {
        Self { capture_id, destroyed }
    }

    pub(super) fn capture_id(&self) -> u64 {
        self.capture_id
    }

    /// Returns whether the graph and its executables have been destroyed, and their launches have finished.
    pub(super) fn is_destroyed(&self) -> bool {
        self.destroyed.load(Acquire)
    }
}

struct Graphs {
    by_capture_id: BTreeMap<u64, Graph>,
    /// Destroyed graphs are removed when there are this many entries.
    prune_at: usize,
}

impl Graphs {
    const fn new() -> Self {
        Self { by_capture_id: BTreeMap::new(), prune_at: 0 }
    }

    fn get_or_insert(&mut self, capture_id: u64, watch: impl FnOnce() -> Result<Arc<AtomicBool>>) -> Result<Graph> {
        if let Some(graph) = self.by_capture_id.get(&capture_id) {
            return Ok(graph.clone());
        }
        if self.by_capture_id.len() >= self.prune_at {
            self.by_capture_id.retain(|_, graph| !graph.is_destroyed());
            self.prune_at = 2 * self.by_capture_id.len();
        }
        let graph = Graph::new(capture_id, watch()?);
        self.by_capture_id.insert(capture_id, graph.clone());
        Ok(graph)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::error::error;

    #[test]
    fn a_failure_to_create_the_user_object_is_not_remembered() {
        let mut graphs = Graphs::new();
        assert!(graphs.get_or_insert(1, || Err(error!(Cuda, "refused"))).is_err());
        assert!(graphs.get_or_insert(1, || Ok(Arc::default())).is_ok());
    }

    #[test]
    fn destroyed_graphs_are_forgotten_and_live_ones_are_kept() {
        let mut graphs = Graphs::new();
        for id in 0..1000 {
            graphs.get_or_insert(id, || Ok(Arc::new(AtomicBool::new(id >= 5)))).unwrap();
            assert!(graphs.by_capture_id.len() <= 10);
        }
        for id in 0..5 {
            graphs.get_or_insert(id, || panic!("capture {id} got a second user object")).unwrap();
        }
    }
}
