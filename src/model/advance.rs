//! Brings sequences up to their inputs, computing only what they do not hold yet.

use std::ops::Range;

use wastenot_core::{Logits, Observer, Patches, Run};

use super::input::PlacedImage;
use super::{Input, Model};
use crate::Error;

/// What a sequence has computed.
#[derive(Default)]
pub(super) struct Held {
    pub input: Input,
    /// The image that the sequence has reached, and its embeddings.
    image: Option<(PlacedImage, Vec<f32>)>,
}

/// One sequence's part in a pass.
#[derive(Clone, Copy, Debug)]
pub struct Step<'a> {
    /// Which sequence.
    pub sequence: usize,
    /// What it should hold in the end. If it holds anything but a shorter prefix of this, it starts afresh.
    pub input: &'a Input,
    /// The most positions that it may add in this pass.
    pub most: usize,
    /// The new positions whose logits are wanted. `Last` means the last of `input`.
    pub logits: Logits,
}

impl Model {
    /// What a sequence has computed so far.
    pub fn held(&self, sequence: usize) -> &Input {
        &self.sequences[sequence].input
    }

    /// How many positions of `input` a sequence need not compute. KDA's state cannot be rewound, so that is
    /// all that it holds, if this is a shorter prefix of `input`, or else none.
    pub fn reusable(&self, sequence: usize, input: &Input) -> usize {
        let held = self.held(sequence);
        if held.len() < input.len() && input.starts_with(held) { held.len() } else { 0 }
    }

    /// Empties a sequence.
    pub fn reset(&mut self, sequence: usize) {
        self.runner.reset(sequence);
        self.sequences[sequence].input.clear();
    }

    /// Empties a sequence, and drops the image that [`Self::reset`] keeps encoded for another try.
    #[cfg(feature = "server")]
    pub(crate) fn forget(&mut self, sequence: usize) {
        self.reset(sequence);
        self.sequences[sequence].image = None;
    }

    /// The logits of the token after `input`, on sequence 0.
    pub fn logits(&mut self, input: &Input) -> Result<Vec<f32>, Error> {
        let mut last = Vec::new();
        self.feed(0, input, Logits::Last, &mut |_, logits: &[f32]| last = logits.into())?;
        Ok(last)
    }

    /// Brings one sequence up to `input`, in as few passes as the budget allows.
    pub fn feed(
        &mut self,
        sequence: usize,
        input: &Input,
        logits: Logits,
        observer: &mut dyn Observer,
    ) -> Result<(), Error> {
        loop {
            self.advance(&[Step { sequence, input, most: usize::MAX, logits }], observer)?;
            if self.held(sequence).len() == input.len() {
                return Ok(());
            }
        }
    }

    /// Takes distinct sequences one pass further, together, so that they share their reads. Each adds at
    /// least one position; the rest of the pass goes to the earlier steps first. [`Self::held`] says how far
    /// each got.
    ///
    /// If the pass fails or is cancelled midway, its sequences are empty. A bad input or image changes none
    /// but its own.
    pub fn advance(&mut self, steps: &[Step<'_>], observer: &mut dyn Observer) -> Result<(), Error> {
        steps.iter().try_for_each(|step| self.check(step.input))?;
        let mut spare_rows = self.memory.engine.sizes().chunk_rows - steps.len();
        let mut spans = Vec::with_capacity(steps.len());
        for step in steps {
            let span = self.next_span(step, step.most.clamp(1, 1 + spare_rows), observer)?;
            spare_rows -= span.len() - 1;
            spans.push(span);
        }

        let (sequences, hidden) = (&self.sequences, self.stored.layout.config.hidden);
        let runs = steps.iter().zip(spans).map(|(step, span)| {
            let image_rows = sequences[step.sequence].image.as_ref().map_or(&[][..], |(image, rows)| {
                let Range { start, end } = image.positions;
                &rows[(span.start.max(start) - start) * hidden..(span.end.min(end) - start) * hidden]
            });
            let logits = if step.logits == Logits::Last && span.end < step.input.len() {
                Logits::None
            } else {
                step.logits
            };
            Run { sequence: step.sequence, tokens: &step.input.tokens[span], image_rows, logits }
        });
        let outcome = self.runner.forward(&runs.collect::<Vec<_>>(), observer);

        for step in steps {
            match self.runner.engine().sequences()[step.sequence].len() {
                0 => self.reset(step.sequence),
                len => self.sequences[step.sequence].input.extend_from(step.input, len),
            }
        }
        outcome.map_err(|error| self.explain(error))
    }

    /// Whether an input is neither empty, nor longer than the context, nor continued in the middle of an image.
    pub fn check(&self, input: &Input) -> Result<(), Error> {
        match input.len() {
            0 => Err(Error::Invalid("the prompt is empty".into())),
            tokens if tokens > self.context() => {
                Err(Error::Engine(wastenot_core::Error::ContextFull { tokens, context: self.context() }))
            }
            _ if !input.images_are_in_place() => {
                Err(Error::Invalid("the prompt has a token inside an image".into()))
            }
            _ => Ok(()),
        }
    }

    /// The positions that a step adds. They touch at most one image, which is encoded here.
    fn next_span(
        &mut self,
        step: &Step<'_>,
        most: usize,
        observer: &mut dyn Observer,
    ) -> Result<Range<usize>, Error> {
        let start = self.reusable(step.sequence, step.input);
        if start == 0 {
            self.reset(step.sequence);
        }
        let end = step.input.len().min(start + most);
        let mut images = step
            .input
            .images
            .iter()
            .filter(|image| image.positions.end > start && image.positions.start < end);
        let (image, encoded) = (images.next(), &mut self.sequences[step.sequence].image);
        if encoded.as_ref().map(|(image, _)| image) != image {
            *encoded = None;
            if let Some(image) = image {
                self.sequences[step.sequence].image =
                    Some((image.clone(), self.encode_image(image, observer)?));
            }
        }
        Ok(start..images.next().map_or(end, |next| next.positions.start))
    }

    fn encode_image(&mut self, placed: &PlacedImage, observer: &mut dyn Observer) -> Result<Vec<f32>, Error> {
        let (image, config) =
            (self.prompter.image_reader()?.decode(&placed.file)?, &self.stored.layout.config);
        let patches = Patches { rows: image.grid_rows, columns: image.grid_columns, values: &image.patches };
        let count = placed.positions.len() * super::images::MERGED;
        if patches.rows * patches.columns != count
            || config.vision.is_none_or(|vision| patches.values.len() != count * vision.patch_len)
        {
            return Err(Error::Invalid(
                "the image was prepared for another model, or with another patch limit".into(),
            ));
        }
        let mut rows = vec![0.0; placed.positions.len() * config.hidden];
        let outcome = self.runner.encode_image(patches, &mut rows, observer);
        outcome.map(|()| rows).map_err(|error| self.explain(error))
    }
}
