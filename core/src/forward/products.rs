//! Shares matrix products among threads.

use wastenot_simd::{GridMut, Inputs, Matrix, PANEL_ROWS, Shape, multiply};

use crate::cpu::Cpu;

/// The least work in a task, in the units of [`cost`]: a few microseconds. Each task starts its stream cold,
/// and on Zen 5 the `limits` benchmark loses a fifth of the RAM rate to tasks of a quarter of this.
const SMALLEST_TASK: usize = 96 << 10;
/// A task is this fraction of a thread's share of what is left. Tasks shrink as the end nears, so threads
/// finish together, even if some are three times slower than others.
const TASKS_PER_SHARE: usize = 3;
/// Tasks are whole register tiles.
const TASK_ROWS: usize = 2 * PANEL_ROWS;

/// `out = matrix[first_row..] · inputs`.
pub(super) struct Product<'a> {
    pub matrix: Matrix<'a>,
    pub first_row: usize,
    pub inputs: Inputs<'a>,
    pub out: GridMut<'a>,
}

/// About the time for `rows` of a matrix, in bytes streamed. Up to four inputs come free with the stream.
pub(super) fn cost(shape: Shape, rows: usize, inputs: usize) -> usize {
    (rows.div_ceil(PANEL_ROWS) * shape.panel_bytes()).saturating_mul(inputs.div_ceil(4))
}

/// Runs `products`, whose costs add up to about `total_cost`.
pub(super) fn multiply_all<'a>(
    cpu: Cpu<'_>,
    total_cost: usize,
    mut products: impl Iterator<Item = Product<'a>> + Send,
) {
    let (isa, shares) = (cpu.isa, TASKS_PER_SHARE * cpu.workers.threads());
    let (mut current, mut left) = (None::<Product<'a>>, total_cost);
    let tasks = core::iter::from_fn(move || {
        let mut product = current.take().or_else(|| products.next())?;
        let (shape, inputs) = (product.matrix.shape(), product.out.rows());
        let rows =
            (left / shares).max(SMALLEST_TASK).div_ceil(cost(shape, TASK_ROWS, inputs).max(1)) * TASK_ROWS;
        left = left.saturating_sub(cost(shape, rows.min(product.out.columns()), inputs));
        if rows >= product.out.columns() {
            return Some(product);
        }
        let out = product.out.take_columns(rows);
        let task = Product { out, ..product };
        current = Some(Product { first_row: product.first_row + rows, ..product });
        Some(task)
    });
    let run = |task: Product<'_>| multiply(isa, task.matrix, task.first_row, task.inputs, task.out);
    if total_cost <= SMALLEST_TASK { tasks.for_each(run) } else { cpu.for_each(tasks, run) }
}
