//! What a sequence is made of: tokens, and images among them.

use std::ops::Range;
use std::sync::Arc;

use wastenot_core::IMAGE_ROW;

/// An image file, and the positions that its embeddings take.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct PlacedImage {
    pub positions: Range<usize>,
    pub file: Arc<[u8]>,
}

/// A prompt, and whatever has been generated after it. Images are decoded only when they are computed.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Input {
    pub(crate) tokens: Vec<u32>,
    pub(crate) images: Vec<PlacedImage>,
    pub(crate) turn_ends: Vec<usize>,
}

impl From<Vec<u32>> for Input {
    fn from(tokens: Vec<u32>) -> Self {
        Self { tokens, ..Self::default() }
    }
}

impl Input {
    /// The number of positions.
    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// Whether there are no positions.
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// A token for each position. Those of an image are `u32::MAX`.
    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    /// Where the finished turns of a rendered conversation end: a later prompt is likely to part there.
    pub fn turn_ends(&self) -> &[usize] {
        &self.turn_ends
    }

    /// Adds a token.
    pub fn push(&mut self, token: u32) {
        self.tokens.push(token);
    }

    pub(super) fn push_image(&mut self, file: Arc<[u8]>, positions: usize) {
        self.images.push(PlacedImage { positions: self.len()..self.len() + positions, file });
        self.tokens.resize(self.len() + positions, IMAGE_ROW);
    }

    /// Whether this input's first positions are exactly those of `prefix`, images included.
    pub fn starts_with(&self, prefix: &Self) -> bool {
        self.tokens.starts_with(&prefix.tokens) && self.images.starts_with(&prefix.images)
    }

    /// How many positions at the start are the same in both inputs, images included.
    pub fn shared_len(&self, other: &Self) -> usize {
        let tokens =
            self.tokens.iter().zip(&other.tokens).take_while(|(ours, theirs)| ours == theirs).count();
        let differing = self.images.iter().zip(&other.images).find(|(ours, theirs)| ours != theirs);
        differing
            .map_or(tokens, |(ours, theirs)| tokens.min(ours.positions.start).min(theirs.positions.start))
    }

    /// Grows this prefix of `whole` to `len` positions.
    pub(crate) fn extend_from(&mut self, whole: &Self, len: usize) {
        self.tokens.extend_from_slice(&whole.tokens[self.len()..len]);
        let images = whole.images[self.images.len()..].iter().take_while(|image| image.positions.start < len);
        self.images.extend(images.cloned());
    }

    pub(crate) fn clear(&mut self) {
        self.tokens.clear();
        self.images.clear();
    }
}
