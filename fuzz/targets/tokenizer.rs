//! A model's text files, in the order of `FILE_NAMES` with zero bytes between. An empty one is absent.
#![no_main]

use wastenot::text::{ChatFormat, Conversation, FILE_NAMES, Message};
use wastenot_fuzz::{TOKENIZERS, fixture, seed};

const TEXT: &str = "It's 12345 o'clock,\r\n\t  naïve 好 🙂 <|im_end|>";

fn joined(folder: &str) -> Vec<u8> {
    FILE_NAMES.map(|name| std::fs::read(fixture(folder).join(name)).unwrap_or_default()).join(&0)
}

libfuzzer_sys::fuzz_target!(init: seed("tokenizer", TOKENIZERS.map(joined)), |input: &[u8]| {
    let file = |wanted: &str| {
        let mut files = FILE_NAMES.into_iter().zip(input.split(|&byte| byte == 0));
        Ok(files.find(|&(name, file)| name == wanted && !file.is_empty()).map(|(_, file)| file.to_vec()))
    };
    let Ok(format) = ChatFormat::load(&file) else { return };
    let tokenizer = format.tokenizer();
    assert_eq!(tokenizer.decode(&tokenizer.encode(TEXT)), TEXT);
    tokenizer.decode(&tokenizer.encode_markup(TEXT));
    _ = format.render(&Conversation::new([Message::user(TEXT)]), &[]);
});
