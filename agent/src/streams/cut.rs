//! Cuts a stream to a limit, keeping its head and its tail.

use std::collections::VecDeque;

/// The tail is held back until the command ends, and is charged to the sandbox's memory.
const MAX_TAIL: usize = 64 << 10;

pub struct Cut {
    head_left: u64,
    tail: VecDeque<u8>,
    tail_size: usize,
    left_out: u64,
}

impl Cut {
    pub fn new(limit: u64) -> Self {
        let tail_size = clamp(limit / 2, MAX_TAIL);
        Self { head_left: limit - tail_size as u64, tail: VecDeque::new(), tail_size, left_out: 0 }
    }

    /// Takes the next `bytes`, and returns those that can be sent now.
    pub fn take<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        let (head, rest) = bytes.split_at(clamp(self.head_left, bytes.len()));
        self.head_left -= head.len() as u64;
        self.tail.extend(rest);
        let excess = self.tail.len().saturating_sub(self.tail_size);
        self.tail.drain(..excess);
        self.left_out += excess as u64;
        head
    }

    /// The tail, and how many bytes fell between it and the head.
    pub fn finish(self) -> (Vec<u8>, u64) {
        (self.tail.into(), self.left_out)
    }
}

fn clamp(value: u64, most: usize) -> usize {
    usize::try_from(value).map_or(most, |value| value.min(most))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_head_and_the_tail_are_kept_and_the_rest_is_counted() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..500 {
            let limit = rng.usize(..200);
            let stream: Vec<u8> = (0..rng.usize(..400)).map(|_| rng.u8(..)).collect();
            let mut cut = Cut::new(limit as u64);
            let mut sent = Vec::new();
            for piece in stream.chunks(rng.usize(1..50)) {
                sent.extend(cut.take(piece));
            }
            let (tail, left_out) = cut.finish();
            assert!(stream.starts_with(&sent) && stream.ends_with(&tail));
            assert_eq!(sent.len() + tail.len(), stream.len().min(limit));
            assert_eq!(left_out, stream.len().saturating_sub(limit) as u64);
            assert!(left_out == 0 || tail.len() == limit / 2);
        }
    }
}
