//! A C program, linked to the static and to the shared library, against the goldens.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use wastenot_harness::{Deviation, Fixture};
use wastenot_io::checkpoint::Folder;
use wastenot_io::convert::{Settings, convert};
use wastenot_io::isa;

#[track_caller]
fn succeed(command: &mut Command) {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Cargo leaves the libraries of a dependency beside the test.
fn compile(source: &str, library: &str, out: &Path) {
    let (package, test) = (Path::new(env!("CARGO_MANIFEST_DIR")), env::current_exe().unwrap());
    let mut build = cc::Build::new();
    build.target(env!("TARGET")).host(env!("TARGET")).opt_level(0).debug(false).cargo_metadata(false);
    build.std("c99").warnings(true).warnings_into_errors(true).include(package.join("../capi/include"));
    let mut command = build.get_compiler().to_command();
    command.arg(package.join(source)).arg(test.with_file_name(library));
    succeed(command.args(["-pthread", "-ldl", "-lm", "-o"]).arg(out));
}

#[test]
fn a_c_program_gives_the_goldens_with_two_models_open() {
    let scratch = tempfile::tempdir().unwrap();
    let path = |name: &str| scratch.path().join(name);
    let (k3, granite) = (Fixture::K3.golden(), Fixture::Granite.golden());
    let side_files = wastenot::side_file_names();
    let models = [("k3", Fixture::K3, &k3), ("granite", Fixture::Granite, &granite)];
    for (name, fixture, golden) in models {
        let checkpoint = path(&format!("{name}.checkpoint"));
        fs::create_dir(&checkpoint).unwrap();
        for folder in [fixture.path(), fixture.path().with_file_name("tokenizers").join(name)] {
            for file in fs::read_dir(folder).unwrap().map(Result::unwrap) {
                fs::copy(file.path(), checkpoint.join(file.file_name())).unwrap();
            }
        }
        let checkpoint = Folder::open(&checkpoint).unwrap();
        convert(&checkpoint, &path(name), &Settings::native(), &side_files, 1, isa::fastest(), &|_| {})
            .unwrap();
        fs::write(path(&format!("{name}.prompt")), bytemuck::cast_slice(&golden.ids("p19.tokens"))).unwrap();
    }
    fs::write(path("image.prompt"), bytemuck::cast_slice(&k3.ids("image.tokens"))).unwrap();

    let shared = format!("libwastenot_c.{}", env::consts::DLL_EXTENSION);
    for library in ["libwastenot_c.a", &shared] {
        compile("tests/harness/c_api/client.c", library, &path("client"));
        succeed(Command::new(path("client")).current_dir(&scratch).arg(Fixture::K3.path()));
        let take = |name: &str| {
            let bytes = fs::read(path(name)).unwrap();
            fs::remove_file(path(name)).unwrap();
            Vec::from_iter(bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes))
        };
        let assert_logits = |name: &str, expected: &[_]| {
            let logits = Vec::from_iter(take(name).into_iter().map(f32::from_bits));
            Deviation::between(&logits, expected).assert_within(Deviation::F32_TOLERANCE, name);
        };
        for (name, _, golden) in models {
            assert_logits(&format!("{name}.logits"), &golden["p19.logits"].values);
            assert_eq!(take(&format!("{name}.greedy")), golden.ids("greedy.tokens"));
        }
        assert_logits("image.logits", k3["image.logits"].row(k3["image.logits"].shape[0] - 1));
    }

    compile("../capi/examples/answer.c", &shared, &path("answer"));
    succeed(
        Command::new(path("answer"))
            .arg(path("granite"))
            .arg(r#"{"messages": [{"role": "user", "content": "Hi"}]}"#),
    );
}
