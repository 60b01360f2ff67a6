//! Pillow's antialiased bicubic shrink, to the bit: the width and then the height, in fixed point, rounded to
//! 8 bits after each pass. Rows arrive one at a time, and only those under the filter are kept.

/// Red, green, blue and alpha.
pub(super) type Pixel = [u8; 4];

/// A sum of weighted bytes stays under 1.3 · 2²² · 255, which fits an `i32`.
const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

/// The run of source samples that makes one output sample.
struct Window {
    start: usize,
    weights: Vec<i32>,
}

fn bicubic(x: f64) -> f64 {
    match x.abs() {
        x if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x if x < 2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
        _ => 0.0,
    }
}

fn windows(from: usize, to: usize) -> Vec<Window> {
    let scale = from as f64 / to as f64;
    let window = |index: usize| {
        let centre = (index as f64 + 0.5) * scale;
        let start = (centre - 2.0 * scale + 0.5) as usize;
        let end = from.min((centre + 2.0 * scale + 0.5) as usize);
        let taps = (start..end).map(|sample| bicubic((sample as f64 - centre + 0.5) * scale.recip()));
        let total: f64 = taps.clone().sum();
        let weights = taps.map(|tap| (tap / total * f64::from(1 << FRACTION_BITS)).round() as i32).collect();
        Window { start, weights }
    };
    (0..to).map(window).collect()
}

/// No window is longer than this.
fn longest_window(from: usize, to: usize) -> usize {
    from.min(4 * from / to + 2)
}

#[inline(always)]
fn accumulate(sums: &mut [i32; 4], pixel: Pixel, weight: i32) {
    for (sum, level) in sums.iter_mut().zip(pixel) {
        *sum += i32::from(level) * weight;
    }
}

fn to_pixel(sums: [i32; 4]) -> Pixel {
    sums.map(|sum| (sum >> FRACTION_BITS).clamp(0, 255) as u8)
}

fn premultiply(pixel: &mut Pixel) {
    let [colour @ .., alpha] = pixel;
    for level in colour {
        let product = u32::from(*level) * u32::from(*alpha) + 128;
        *level = ((product + (product >> 8)) >> 8) as u8;
    }
}

fn unpremultiply(pixel: &mut Pixel) {
    let [colour @ .., alpha] = pixel;
    for level in colour {
        if let Some(restored) = (255 * u32::from(*level)).checked_div(u32::from(*alpha)) {
            *level = restored.min(255) as u8;
        }
    }
}

/// Shrinks an image that is fed to it from top to bottom.
pub(super) struct Resizer {
    across: Vec<Window>,
    down: Vec<Window>,
    premultiplies: bool,
    /// The latest rows after the first pass; source row `y` is at `y % narrowed.len()`.
    narrowed: Vec<Vec<Pixel>>,
    rows_seen: usize,
    output: Vec<Pixel>,
}

impl Resizer {
    /// Sizes are `[width, height]`, and `to` is nowhere larger than `from`.
    pub(super) fn new(from: [usize; 2], to: [usize; 2], has_alpha: bool) -> Self {
        Self {
            across: windows(from[0], to[0]),
            down: windows(from[1], to[1]),
            // At equal sizes the filter changes nothing, and premultiplying would lose precision.
            premultiplies: has_alpha && from != to,
            narrowed: vec![vec![[0; 4]; to[0]]; longest_window(from[1], to[1])],
            rows_seen: 0,
            output: Vec::with_capacity(to[0] * to[1]),
        }
    }

    /// A bound on the memory that a resizer takes, its output included.
    pub(super) fn peak_bytes(from: [usize; 2], to: [usize; 2]) -> u64 {
        // Weights, windows, row headers and the sums of one row all come to less than this for each sample.
        let tables = 128 * (from[0] + from[1]) as u64;
        tables + (size_of::<Pixel>() * to[0] * (to[1] + longest_window(from[1], to[1]))) as u64
    }

    /// Takes the next source row, which it may overwrite.
    pub(super) fn push_row(&mut self, row: &mut [Pixel]) {
        if self.premultiplies {
            row.iter_mut().for_each(premultiply);
        }
        let slot = self.rows_seen % self.narrowed.len();
        for (narrowed, window) in self.narrowed[slot].iter_mut().zip(&self.across) {
            let mut sums = [HALF; 4];
            for (&pixel, &weight) in row[window.start..].iter().zip(&window.weights) {
                accumulate(&mut sums, pixel, weight);
            }
            *narrowed = to_pixel(sums);
        }
        self.rows_seen += 1;

        while let Some(window) = self.down.get(self.output.len() / self.across.len())
            && window.start + window.weights.len() <= self.rows_seen
        {
            let mut sums = vec![[HALF; 4]; self.across.len()];
            for (y, &weight) in (window.start..).zip(&window.weights) {
                for (sums, &pixel) in sums.iter_mut().zip(&self.narrowed[y % self.narrowed.len()]) {
                    accumulate(sums, pixel, weight);
                }
            }
            self.output.extend(sums.into_iter().map(to_pixel));
        }
    }

    /// The result, row by row, once every source row has been pushed.
    pub(super) fn finish(mut self) -> Vec<Pixel> {
        if self.premultiplies {
            self.output.iter_mut().for_each(unpremultiply);
        }
        self.output
    }
}
