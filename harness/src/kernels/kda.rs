//! Cases for the recurrence and the convolution of Kimi Delta Attention.

use fastrand::Rng;
use wastenot_io::pages::Pages;
use wastenot_simd::kda::{Drive, convolve, recur, state_len};
use wastenot_simd::{Grid, GridMut, Isa};

use super::{Case, EPSILON, Kernel, Sizes, assert_within, copies, gaussian, sigmoid, widen};

pub(super) fn cases(sizes: Sizes) -> Vec<Case> {
    let list: &[_] = match sizes {
        Sizes::Real => &[(128, 1), (128, 256)],
        Sizes::Awkward => &[(1, 3), (7, 1), (16, 2), (33, 9), (64, 4), (100, 3), (128, 2)],
    };
    let mut cases = Vec::new();
    for &(width, rows) in list {
        cases.push(Case::new(format!("recur/{width}/{rows}"), width * width * rows, move || {
            Recur::new(width, rows)
        }));
        for taps in if sizes == Sizes::Real { 4..5 } else { 1..5 } {
            cases.push(Case::new(format!("convolve/{width}/{rows}/{taps}"), width * rows, move || {
                let rng = &mut Rng::with_seed(6);
                let inputs = gaussian(rng, (taps - 1 + rows) * width);
                Convolve { width, taps: gaussian(rng, taps * width), inputs }
            }));
        }
    }
    cases
}

/// The output is the state, then the values.
struct Recur {
    width: usize,
    state: Vec<f32>,
    queries: Vec<f32>,
    keys: Vec<f32>,
    decays: Vec<f32>,
    strengths: Vec<f32>,
    values: Vec<f32>,
    /// States that timed runs take in turn, instead of the output's.
    copies: Option<Pages>,
    runs: usize,
}

impl Recur {
    fn new(width: usize, rows: usize) -> Self {
        let rng = &mut Rng::with_seed(7);
        let [queries, keys] = [(); 2].map(|()| {
            let mut vectors = gaussian(rng, rows * width);
            for vector in vectors.chunks_mut(width) {
                let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt();
                vector.iter_mut().for_each(|x| *x /= length);
            }
            vectors
        });
        let decays = (0..rows * width).map(|_| 1.0 - rng.f32().powi(4)).collect();
        let strengths = (0..rows).map(|_| rng.f32()).collect();
        let (state, values) = (gaussian(rng, width * width), gaussian(rng, rows * width));
        Self { width, state, queries, keys, decays, strengths, values, copies: None, runs: 0 }
    }

    /// Where element `at` of the row-major state is stored.
    fn stored_at(&self, at: usize) -> usize {
        let (key, channel) = (at / self.width, at % self.width);
        (channel / 64 * self.width + key) * 64 + channel % 64
    }
}

impl Kernel for Recur {
    fn start(&self) -> Vec<f32> {
        let mut out = vec![0.0; state_len(self.width) + self.values.len()];
        self.state.iter().enumerate().for_each(|(at, &cell)| out[self.stored_at(at)] = cell);
        out
    }

    fn run(&mut self, isa: Isa, out: &mut [f32]) {
        let (mut state, values) = out.split_at_mut(state_len(self.width));
        if let Some(copies) = &mut self.copies {
            let copies: &mut [f32] = bytemuck::cast_slice_mut(copies);
            self.runs += 1;
            let start = self.runs % (copies.len() / state.len()) * state.len();
            state = &mut copies[start..][..state.len()];
        }
        values.copy_from_slice(&self.values);
        let [queries, keys, decays] =
            [&self.queries, &self.keys, &self.decays].map(|x| Grid::new(x, self.width));
        let drive = Drive { queries, keys, decays, strengths: Grid::new(&self.strengths, 1) };
        recur(isa, state, drive, GridMut::new(values, self.width));
    }

    fn judge(&self, out: &[f32]) {
        let (width, mut state, bound) = (self.width, widen(&self.state), 16.0 * EPSILON);
        for (row, &strength) in self.strengths.iter().enumerate() {
            let [query, key, decay, value] = [&self.queries, &self.keys, &self.decays, &self.values]
                .map(|x| widen(&x[row * width..][..width]));
            for j in 0..width {
                (0..width).for_each(|i| state[i * width + j] *= decay[i]);
                let recalled: f64 = (0..width).map(|i| state[i * width + j] * key[i]).sum();
                let delta = f64::from(strength) * (value[j] - recalled);
                (0..width).for_each(|i| state[i * width + j] += key[i] * delta);
                let at = state_len(width) + row * width + j;
                assert_within(out[at], (0..width).map(|i| state[i * width + j] * query[i]).sum(), bound, at);
            }
        }
        state
            .iter()
            .enumerate()
            .for_each(|(at, &cell)| assert_within(out[self.stored_at(at)], cell, bound, at));
    }

    fn spread(&mut self, bytes: usize) {
        let state = &self.start()[..state_len(self.width)];
        self.copies = Some(copies(bytemuck::cast_slice(state), bytes));
    }
}

/// The inputs and the output are the history, then the rows.
struct Convolve {
    width: usize,
    taps: Vec<f32>,
    inputs: Vec<f32>,
}

impl Kernel for Convolve {
    fn start(&self) -> Vec<f32> {
        self.inputs.clone()
    }

    fn run(&mut self, isa: Isa, out: &mut [f32]) {
        out.copy_from_slice(&self.inputs);
        let (history, rows) = out.split_at_mut(self.taps.len() - self.width);
        convolve(isa, GridMut::new(rows, self.width), Grid::new(&self.taps, self.width), history);
    }

    fn judge(&self, out: &[f32]) {
        let (history, rows) = out.split_at(self.taps.len() - self.width);
        assert_eq!(history, &self.inputs[rows.len()..]);
        for (at, &actual) in rows.iter().enumerate() {
            let taps = self.taps[at % self.width..].iter().zip(&self.inputs[at..]).step_by(self.width);
            let terms = taps.map(|(&tap, &x)| f64::from(tap) * f64::from(x));
            let (sum, size) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
            assert_within(actual, sum * sigmoid(sum), 4.0 * EPSILON * size, at);
        }
    }
}
