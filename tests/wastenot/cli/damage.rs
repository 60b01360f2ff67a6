//! Damaged containers under `run`, `verify` and `verify --repair`.

use std::{fs, io};

use super::{Ran, User, contents};

const RUN: &str = "run model The-quick-brown-fox-jumps-over-the-lazy-dog --temp 0 -n 8";

#[test]
fn a_flipped_byte_in_any_file_is_named_and_repaired_and_gives_no_wrong_text() {
    let user = User::with_model("granite");
    let (expected, sound) = (user.run(RUN).succeeds(), contents(&user.path("model")));
    let mut unread = Vec::new();
    for (name, _) in sound.iter().filter(|(_, bytes)| !bytes.is_empty()) {
        user.flip(&format!("model/{name}"));
        assert!(user.run("verify model").fails(&["--repair"]).contains(name), "{name}");
        let ran = user.run(RUN);
        if ran.status == Some(0) {
            assert_eq!(ran.stdout, expected, "{name}");
            unread.push(name);
        } else {
            assert!(expected.starts_with(ran.fails(&[name]).trim_end_matches('\n')), "{name}");
        }
        assert!(user.run("verify model --repair").succeeds().contains(name), "{name}");
        assert!(contents(&user.path("model")) == sound, "{name}");
    }
    // A run reads all but the spare manifest, and the experts and embeddings that it has no use for.
    unread.retain(|name| *name != "wastenot.spare.json");
    assert!(unread.len() < 8 && unread.iter().all(|name| name.ends_with(".records")), "{unread:?}");
}

#[test]
fn a_missing_or_short_file_is_named_at_open() {
    let user = User::with_model("granite");
    for name in ["wastenot.03.records", "wastenot.index", "tokenizer.json"] {
        let path = format!("model/{name}");
        let bytes = user.read(&path);
        user.write(&path, &bytes[..bytes.len() - 1]);
        assert_eq!(user.run(RUN).fails(&[name]), "");
        fs::remove_file(user.path(&path)).unwrap();
        assert_eq!(user.run(RUN).fails(&[name, "missing"]), "");
        user.write(&path, bytes);
    }
    user.flip("model/tokenizer.json");
    user.run("tokenize model Hi").fails(&["tokenizer.json", "checksum"]);
}

#[test]
fn a_repair_takes_any_copy_of_its_own_source_and_no_other() {
    let user = User::with_model("granite");
    user.copy(&user.path("model"), "before");
    user.flip("model/wastenot.05.records");
    fs::rename(user.path("checkpoint"), user.path("moved")).unwrap();
    user.run("verify model --repair").fails(&["checkpoint", "--from"]);
    user.copy(&super::fixture("kimi-linear-tiny"), "other");
    user.run("verify model --repair --from other").fails(&["tensor"]);
    user.run("verify model --repair --from moved").succeeds();
    user.assert_same_files("model", "before");
}

#[test]
fn damage_sets_the_status_even_if_nobody_reads_the_list() {
    let user = User::with_model("granite");
    user.flip("model/wastenot.05.records");
    let (reader, writer) = io::pipe().unwrap();
    drop(reader);
    Ran::of(user.command("verify model").stdout(writer)).fails(&["damaged"]);
}

#[test]
fn a_waste_container_is_run_and_verified_but_never_changed() {
    let user = User::new();
    user.copy(&super::fixture("waste/k3-wide-q3g-vq2r"), "model");
    user.copy(&user.path("model"), "before");
    user.run("verify model").says(&["is sound", "experts only"]);
    user.run("eval model --ids 1,2,3").succeeds();
    let ids = user.run("tokenize model Hello").succeeds();
    assert_eq!(user.run_with("detokenize model", &ids).succeeds(), "Hello\n");
    user.run("verify model --repair").fails(&["cannot be repaired"]);
    user.run("spread model --drive other").fails(&["not a wastenot container"]);
    user.run("rm model").fails(&["not a wastenot container"]);
    user.assert_same_files("model", "before");

    let mut bank = user.read("model/experts-L1.bin");
    bank[1000] ^= 1;
    user.write("model/experts-L1.bin", bank);
    assert!(user.run("verify model").fails(&["damaged"]).contains("experts-L1.bin"));
}
