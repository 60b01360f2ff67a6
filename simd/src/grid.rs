//! Rows of floats with a stride, so that threads can own different columns of the same rows.
#![allow(unsafe_code)]

use core::marker::PhantomData;
use core::ops::Range;
use core::ptr::NonNull;

/// A shared view of `rows` rows of `columns` floats.
///
/// Invariant: row `i` starts `i · stride` floats after `start` and is borrowed for `'a`. What lies between
/// the rows may belong to others.
#[derive(Clone, Copy, Debug)]
pub struct Grid<'a> {
    start: NonNull<f32>,
    rows: usize,
    columns: usize,
    stride: usize,
    borrow: PhantomData<&'a [f32]>,
}

/// An exclusive [`Grid`]. Its rows do not overlap.
#[derive(Debug)]
pub struct GridMut<'a>(Grid<'a>, PhantomData<&'a mut [f32]>);

// SAFETY: a `Grid` stands for shared references to floats, and a `GridMut` for exclusive ones.
unsafe impl Send for Grid<'_> {}
// SAFETY: as above; nothing is written through a shared reference to either.
unsafe impl Sync for Grid<'_> {}

impl<'a> Grid<'a> {
    /// Views `values` as rows of `columns`, one after another.
    pub fn new(values: &'a [f32], columns: usize) -> Self {
        Self::over(NonNull::from(values), columns, columns)
    }

    fn over(values: NonNull<[f32]>, columns: usize, stride: usize) -> Self {
        assert!(columns <= stride);
        let rows = values.len().checked_div(stride).unwrap_or(0);
        Self { start: values.cast(), rows, columns, stride, borrow: PhantomData }
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The length of a row.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// One row.
    #[inline]
    pub fn row(&self, row: usize) -> &'a [f32] {
        // SAFETY: the invariant covers every row that `row_pointer` accepts.
        unsafe { self.row_pointer(row).as_ref() }
    }

    #[inline]
    fn row_pointer(&self, row: usize) -> NonNull<[f32]> {
        assert!(row < self.rows);
        // SAFETY: the row lies within the slice that the grid was made from.
        NonNull::slice_from_raw_parts(unsafe { self.start.add(row * self.stride) }, self.columns)
    }

    /// A rectangle of this grid.
    #[inline]
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        assert!(columns.start <= columns.end && columns.end <= self.columns);
        let offset = if rows.is_empty() { 0 } else { rows.start * self.stride + columns.start };
        // SAFETY: the offset is zero, or within or just past the end of one of our rows.
        let start = unsafe { self.start.add(offset) };
        Self { start, rows: rows.len(), columns: columns.len(), ..self }
    }
}

impl<'a> GridMut<'a> {
    /// Views `values` as rows of `columns`, one after another.
    pub fn new(values: &'a mut [f32], columns: usize) -> Self {
        Self::strided(values, columns, columns)
    }

    /// Views the first `columns` of every `stride` floats.
    pub fn strided(values: &'a mut [f32], columns: usize, stride: usize) -> Self {
        Self(Grid::over(NonNull::from(values), columns, stride), PhantomData)
    }

    /// The number of rows.
    pub fn rows(&self) -> usize {
        self.0.rows
    }

    /// The length of a row.
    pub fn columns(&self) -> usize {
        self.0.columns
    }

    /// The same rows, to read.
    pub fn view(&self) -> Grid<'_> {
        self.0
    }

    /// The same rows for a shorter time.
    pub fn reborrow(&mut self) -> GridMut<'_> {
        GridMut(self.0, PhantomData)
    }

    /// One row.
    #[inline]
    pub fn row(&self, row: usize) -> &[f32] {
        self.0.row(row)
    }

    /// One row, to write.
    #[inline]
    pub fn row_mut(&mut self, row: usize) -> &mut [f32] {
        // SAFETY: the grid came from an exclusive borrow, and `&mut self` excludes every other view of it.
        unsafe { self.0.row_pointer(row).as_mut() }
    }

    /// A rectangle of this grid.
    #[inline]
    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> GridMut<'_> {
        GridMut(self.0.part(rows, columns), PhantomData)
    }

    /// Splits off the first `count` rows.
    pub fn take_rows(&mut self, count: usize) -> Self {
        let whole = self.0;
        self.0 = whole.part(count..whole.rows, 0..whole.columns);
        Self(whole.part(0..count, 0..whole.columns), PhantomData)
    }

    /// Splits off the first `count` columns.
    pub fn take_columns(&mut self, count: usize) -> Self {
        let whole = self.0;
        self.0 = whole.part(0..whole.rows, count..whole.columns);
        Self(whole.part(0..whole.rows, 0..count), PhantomData)
    }

    /// Splits into bands of `width` columns. The last may be narrower.
    pub fn bands(mut self, width: usize) -> impl Iterator<Item = Self> + Send {
        (0..self.columns().div_ceil(width)).map(move |_| self.take_columns(width.min(self.columns())))
    }

    /// Splits into rows.
    #[inline]
    pub fn into_rows(self) -> impl ExactSizeIterator<Item = &'a mut [f32]> + Send {
        let grid = self.0;
        // SAFETY: `self` is consumed, its rows do not overlap, and each is handed out once.
        (0..grid.rows).map(move |row| unsafe { grid.row_pointer(row).as_mut() })
    }
}
