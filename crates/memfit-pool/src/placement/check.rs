//! The invariants of placement, for tests.

use std::collections::BTreeSet;

use super::{Id, NONE, Placement, Span, TAKEN, bin_of};

impl Placement {
    /// Panics unless the tables agree. Returns the taken spans.
    pub fn check(&self) -> Vec<Span> {
        let lane_of = |span: &Span| if span.free_in == TAKEN { span.note.lane } else { span.free_in };
        let (mut end, mut right) = (self.claimed, NONE);
        let (mut holes, mut taken) = (BTreeSet::new(), Vec::new());
        for id in self.downwards() {
            let (span, above) = (self.span(id), self.span(right));
            assert!(span.bytes > 0 && span.end() == end && span.right == right, "spans tile the range");
            if right != NONE && lane_of(span) != lane_of(above) {
                assert!(end.is_multiple_of(1 << self.page_bits), "lanes share no page");
            }
            if span.free_in == TAKEN {
                taken.push(*span);
            } else {
                assert_ne!(span.free_in, above.free_in, "free neighbours are merged");
                holes.insert(id);
            }
            (end, right) = (span.start, id);
        }
        assert_eq!(end, 0);
        assert_eq!(1 + holes.len() + taken.len() + self.chain(self.unused).count(), self.spans.len());

        for (lane, bins) in self.lanes.iter().enumerate() {
            let mut bin = 0;
            while let Some(first) = bins.first_above(bin) {
                assert_ne!(first, NONE, "a bin marked full has a hole");
                bin = bin_of(self.span(first).bytes);
                let mut previous: Id = NONE;
                for id in self.chain(first) {
                    let hole = self.span(id);
                    assert_eq!(
                        (hole.free_in as usize, bin_of(hole.bytes), hole.previous),
                        (lane, bin, previous)
                    );
                    assert!(holes.remove(&id));
                    previous = id;
                }
            }
        }
        assert!(holes.is_empty(), "every hole is in a bin");

        assert_eq!(self.blocks().count(), self.blocks);
        assert!(self.blocks().all(|id| self.find_block(self.span(id).start) == Some(id)));
        taken
    }
}
