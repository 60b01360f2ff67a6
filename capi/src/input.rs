//! Tokens, text and conversations, and the inputs that are made of them.

use std::ffi::c_char;
use std::sync::Arc;

use wastenot::text::Conversation;
use wastenot::{Input, Prompter};

use crate::error::{Failure, WastenotError, WastenotStatus, guard};
use crate::model::WastenotModel;
use crate::pointers::{array, counted_text, needed, put_array, put_new};

/// What a model is to continue: tokens, and images among them.
pub struct WastenotInput {
    pub(crate) input: Input,
    /// What it was rendered from, which decides how a reply is read.
    pub(crate) conversation: Option<Conversation>,
}

/// The contents of a PNG, JPEG, WebP or GIF file.
#[repr(C)]
pub struct WastenotImage {
    /// They are copied.
    bytes: *const u8,
    /// Their number.
    length: usize,
}

fn prompter(model: Option<&WastenotModel>) -> Result<&Prompter, Failure> {
    Ok(&needed(model, "model")?.prompter)
}

/// # Safety
/// The header's contract.
unsafe fn files(images: *const WastenotImage, count: usize) -> Result<Vec<Arc<[u8]>>, Failure> {
    // SAFETY: the caller's promise, which covers the pointers inside the images too.
    unsafe {
        let images = array(images, count, "images")?;
        images.iter().map(|image| Ok(array(image.bytes, image.length, "an image")?.into())).collect()
    }
}

/// Turns text into tokens, at most one for each byte. With `markup`, the spelling of a control token becomes
/// that token: never use it on text from a user.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wastenot_tokenize(
    model: Option<&WastenotModel>,
    text: *const c_char,
    length: usize,
    markup: bool,
    out: *mut u32,
    capacity: usize,
    count: *mut usize,
    error: *mut WastenotError,
) -> WastenotStatus {
    // SAFETY: the header's contract.
    unsafe {
        guard(error, || {
            let (tokenizer, text) =
                (prompter(model)?.format()?.tokenizer(), counted_text(text, length, "text")?);
            let tokens = if markup { tokenizer.encode_markup(text) } else { tokenizer.encode(text) };
            put_array(&tokens, out, capacity, count)
        })
    }
}

/// Turns tokens into text. It ends with a NUL, which is counted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wastenot_detokenize(
    model: Option<&WastenotModel>,
    tokens: *const u32,
    token_count: usize,
    out: *mut c_char,
    capacity: usize,
    count: *mut usize,
    error: *mut WastenotError,
) -> WastenotStatus {
    // SAFETY: the header's contract.
    unsafe {
        guard(error, || {
            let text =
                prompter(model)?.format()?.tokenizer().decode(array(tokens, token_count, "tokens")?) + "\0";
            put_array(text.as_bytes(), out.cast(), capacity, count)
        })
    }
}

/// Makes an input of tokens. The n-th image takes the place of the n-th `<|media_pad|>`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wastenot_input_from_tokens(
    model: Option<&WastenotModel>,
    tokens: *const u32,
    token_count: usize,
    images: *const WastenotImage,
    image_count: usize,
    input: *mut *mut WastenotInput,
    error: *mut WastenotError,
) -> WastenotStatus {
    // SAFETY: the header's contract.
    unsafe {
        guard(error, || {
            put_new(input, "input", || {
                let tokens = array(tokens, token_count, "tokens")?.into();
                let input = prompter(model)?.splice(tokens, &files(images, image_count)?)?;
                Ok(WastenotInput { input, conversation: None })
            })
        })
    }
}

/// Makes the input for the assistant's next turn from the JSON of an OpenAI chat request: its messages, tools
/// and reasoning effort. There is one image for each `image_url` part, whose URL is not read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wastenot_input_from_chat(
    model: Option<&WastenotModel>,
    json: *const c_char,
    length: usize,
    images: *const WastenotImage,
    image_count: usize,
    input: *mut *mut WastenotInput,
    error: *mut WastenotError,
) -> WastenotStatus {
    // SAFETY: the header's contract.
    unsafe {
        guard(error, || {
            put_new(input, "input", || {
                let json = counted_text(json, length, "json")?.trim_start_matches('\u{feff}');
                let conversation = serde_json::from_str(json).map_err(Failure::invalid)?;
                let input = prompter(model)?.render(&conversation, &files(images, image_count)?)?;
                Ok(WastenotInput { input, conversation: Some(conversation) })
            })
        })
    }
}

/// Adds tokens to an input that no other call is using: not from its own callback.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wastenot_input_append(
    input: Option<&mut WastenotInput>,
    tokens: *const u32,
    token_count: usize,
    error: *mut WastenotError,
) -> WastenotStatus {
    // SAFETY: the header's contract.
    unsafe {
        guard(error, || {
            let input = &mut needed(input, "input")?.input;
            array(tokens, token_count, "tokens")?.iter().for_each(|&token| input.push(token));
            Ok(())
        })
    }
}

/// Gives a token for each position of an input. Those of an image are UINT32_MAX.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn wastenot_input_tokens(
    input: Option<&WastenotInput>,
    out: *mut u32,
    capacity: usize,
    count: *mut usize,
    error: *mut WastenotError,
) -> WastenotStatus {
    // SAFETY: the header's contract.
    unsafe { guard(error, || put_array(needed(input, "input")?.input.tokens(), out, capacity, count)) }
}

/// Frees an input. NULL is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn wastenot_input_free(input: Option<Box<WastenotInput>>) {
    drop(input);
}
