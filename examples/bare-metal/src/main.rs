//! The platform's part of a host, on a Cortex-M4. There is no allocator, so a use of the heap would not link.
//!
//! Semihosting stands in for a memory card: the container is the folder `model` beside the emulator.
#![no_std]
#![no_main]

use core::iter;

use cortex_m_rt::{ExceptionFrame, STACK_PAINT_VALUE, entry, exception};
use semihosting::fs::File;
use semihosting::io::{Read, Seek, SeekFrom, Write};
use semihosting::{eprintln, println, process};
use wastenot_core::host::ReadError;
use wastenot_example_host::generate;

const ARENA_BYTES: usize = 1900 << 10;
const PROMPT: [u32; 3] = [1, 2, 3];
const NEW_TOKENS: usize = 8;

#[entry]
fn main() -> ! {
    // `entry` turns this into the only reference to it.
    static mut ARENA: [u8; ARENA_BYTES] = [0; ARENA_BYTES];

    let mut logits_file = File::create(c"logits.f32").expect("the folder is writable");
    PROMPT.iter().for_each(|token| println!("{token}"));
    let outcome = generate(ARENA, &mut read_at, &PROMPT, NEW_TOKENS, &mut |token, logits| {
        println!("{token}");
        logits_file.write_all(bytemuck::cast_slice(logits)).expect("the logits can be written");
    });
    match outcome {
        Ok(counters) => {
            eprintln!("{counters:?}\narena: {ARENA_BYTES} bytes, stack: {} bytes", stack_peak_bytes())
        }
        Err(error) => eprintln!("error: {error}"),
    }
    process::exit(outcome.is_err().into())
}

fn read_at(name: &str, offset: u64, buffer: &mut [u8]) -> Result<(), ReadError> {
    let path = heapless::format!(48; "model/{name}\0").expect("a container's names are short");
    File::open(core::ffi::CStr::from_bytes_with_nul(path.as_bytes()).expect("it ends in its only NUL"))
        .and_then(|mut file| file.seek(SeekFrom::Start(offset)).and_then(|_| file.read_exact(buffer)))
        .map_err(|error| error.raw_os_error().map_or(ReadError::Truncated, ReadError::Failed))
}

/// The start-up code painted the whole stack, so the deepest call reached as far as the paint is gone.
fn stack_peak_bytes() -> usize {
    unsafe extern "C" {
        static _stack_end: u32;
        static _stack_start: u32;
    }
    let words = iter::successors(Some(&raw const _stack_end), |word| Some(word.wrapping_add(1)));
    // SAFETY: the linker script puts the stack in RAM from `_stack_end` up, and the walk stops at its used part.
    let untouched = words.take_while(|word| unsafe { word.read_volatile() } == STACK_PAINT_VALUE).count();
    (&raw const _stack_start).addr() - (&raw const _stack_end).addr() - untouched * size_of::<u32>()
}

#[exception]
unsafe fn HardFault(frame: &ExceptionFrame) -> ! {
    panic!("{frame:?}")
}
