//! What users have stored must go on opening. If a test here fails, add a migration: do not renew the files.

use std::fs;

use wastenot::text::Thinking;
use wastenot::wastenot_io::convert::Settings;
use wastenot::{Chat, Model};

use super::{Tiny, assert_goes_on, fixture, options};

fn stored_model() -> Model {
    Model::open(fixture("stored/granite"), &options()).unwrap()
}

#[test]
fn a_stored_container_gives_its_logits() {
    let logits = stored_model().logits(&vec![3, 1, 4, 1, 5, 9, 2, 6].into()).unwrap();
    let bytes: Vec<_> = logits.into_iter().flat_map(f32::to_le_bytes).collect();
    assert!(bytes == fs::read(fixture("stored/granite.f32")).unwrap());
}

#[test]
fn a_stored_chat_goes_on() {
    let (mut model, mut chat) = (stored_model(), Chat::new(None, Thinking::Unspecified));
    chat.load(&mut model, fixture("stored/granite.chat")).unwrap();
    assert_eq!((chat.messages().len(), chat.messages()[0].text().as_str()), (2, "Hello"));
    let (mut input, held) = (chat.transcript().clone(), model.held(0).len());
    input.push(1);
    assert!(held > 0);
    assert_goes_on(&mut model, &input, held);
}

/// These two are too large to keep, but while their records stay the same, the logit snapshots cover them.
#[test]
fn the_kimi_models_convert_to_the_records_that_users_hold() {
    for (family, index_crc32) in [("k3", 1_178_404_694), ("kimi-linear", 2_652_716_587)] {
        let tiny = Tiny::converted(family, &Settings::default());
        assert_eq!(tiny.open(options()).files().fingerprint() >> 32, index_crc32, "{family}");
    }
}
