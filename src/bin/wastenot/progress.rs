//! Progress on stderr: a bar that leaves no trace on a terminal, and a line now and then in a log.

use std::io::{self, IsTerminal};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use console::Term;
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle, TermLike};
use wastenot_io::container::Progress;

use crate::report;

const LOG_INTERVAL_SECONDS: u64 = 10;
/// Enough for Ctrl-C to be pressed a few times between two drawings.
const ECHO_COLUMNS: u16 = 8;

/// `counts` is a template that says how much of `total` is done.
fn bar(task: &str, counts: &str, total: u64) -> ProgressBar {
    let (target, picture) = if io::stderr().is_terminal() && !console::is_dumb() {
        (
            ProgressDrawTarget::term_like_with_hz(Box::new(Narrowed(Term::buffered_stderr())), 20),
            "{wide_bar} ",
        )
    } else {
        let log = Log { started: Instant::now(), lines: AtomicU64::new(0) };
        (ProgressDrawTarget::term_like_with_hz(Box::new(log), 1), "")
    };
    let style = ProgressStyle::with_template(&format!("{task} {picture}{counts}, {{eta}} left"));
    ProgressBar::with_draw_target(Some(total), target)
        .with_style(style.expect("a valid template"))
        .with_finish(ProgressFinish::AndClear)
}

/// A bar over the positions of a prompt.
pub fn prompt_bar(positions: usize, quiet: bool) -> ProgressBar {
    if quiet { ProgressBar::hidden() } else { bar("prompt", "{pos}/{len} tokens", positions as u64) }
}

/// A bar over the records of a container.
pub fn records_bar(task: &str) -> ProgressBar {
    bar(task, "{binary_bytes}/{binary_total_bytes} at {binary_bytes_per_sec}", 0)
}

/// What moves a [`records_bar`].
pub fn mover(bar: &ProgressBar) -> impl Fn(Progress) + Sync {
    |Progress { done_bytes, total_bytes }| {
        if done_bytes == 0 {
            bar.reset();
            bar.set_length(total_bytes);
        }
        bar.set_position(done_bytes);
    }
}

/// A terminal with room to spare at its right edge. There it echoes `^C`, which would otherwise start a new line
/// and leave the bar behind.
#[derive(Debug)]
struct Narrowed(Term);

impl TermLike for Narrowed {
    fn width(&self) -> u16 {
        self.0.size().1.saturating_sub(ECHO_COLUMNS).max(1)
    }

    fn write_str(&self, text: &str) -> io::Result<()> {
        self.0.write_str(text)
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.0.write_line(text)
    }

    fn move_cursor_up(&self, lines: usize) -> io::Result<()> {
        self.0.move_cursor_up(lines)
    }

    fn move_cursor_down(&self, lines: usize) -> io::Result<()> {
        self.0.move_cursor_down(lines)
    }

    fn move_cursor_right(&self, columns: usize) -> io::Result<()> {
        self.0.move_cursor_right(columns)
    }

    fn move_cursor_left(&self, columns: usize) -> io::Result<()> {
        self.0.move_cursor_left(columns)
    }

    fn clear_line(&self) -> io::Result<()> {
        self.0.clear_line()
    }

    fn flush(&self) -> io::Result<()> {
        self.0.flush()
    }
}

/// Stands in for a terminal, and passes on one of the lines drawn in each interval but the first.
#[derive(Debug)]
struct Log {
    started: Instant,
    lines: AtomicU64,
}

impl TermLike for Log {
    fn write_str(&self, text: &str) -> io::Result<()> {
        let due = self.started.elapsed().as_secs() / LOG_INTERVAL_SECONDS;
        if !text.trim().is_empty() && self.lines.fetch_max(due, Ordering::Relaxed) < due {
            report::note(text);
        }
        Ok(())
    }

    fn write_line(&self, text: &str) -> io::Result<()> {
        self.write_str(text)
    }

    fn width(&self) -> u16 {
        120
    }

    fn move_cursor_up(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_down(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_right(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn move_cursor_left(&self, _: usize) -> io::Result<()> {
        Ok(())
    }

    fn clear_line(&self) -> io::Result<()> {
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        Ok(())
    }
}
