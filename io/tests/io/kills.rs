//! Writers and movers are killed at random moments, as real processes.

use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, thread};

use tempfile::tempdir;
use wastenot_io::container::{self, Container, ContainerError};

use crate::container::{drives, job, read_all, write};
use crate::folders::contents;

const CHILD_FOLDER: &str = "WASTENOT_TEST_CHILD_FOLDER";
const READY: &str = "ready to be killed";

/// Runs `task` in children of the test `name`, kills each at another moment, and runs it again to its end.
///
/// `prepare` sets the folder up, and `inspect` sees it just after each kill.
fn survives_kills(name: &str, kills: u32, prepare: fn(&Path), task: fn(&Path), inspect: fn(&Path)) {
    if let Some(root) = env::var_os(CHILD_FOLDER) {
        println!("{READY}");
        return task(root.as_ref());
    }
    let root = tempdir().unwrap();
    let root = root.path();
    prepare(root);
    let start = Instant::now();
    task(root);
    let duration = start.elapsed();
    let written = || {
        let mut folders = ["own", "second"].map(|folder| contents(&root.join(folder)));
        // The mark differs for each container. Removing one succeeds only if its mark is right.
        folders[1].remove("wastenot.owner").unwrap();
        folders
    };
    let expected = written();
    for kill in 0..kills {
        container::remove(&root.join("own")).unwrap();
        prepare(root);
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--exact", name, "--nocapture"]).env(CHILD_FOLDER, root).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains(READY)));
        thread::sleep(duration * kill / kills);
        child.kill().unwrap();
        child.wait().unwrap();
        inspect(&root.join("own"));
        task(root);
        assert!(written() == expected, "kill {kill}");
    }
}

fn two_drives(root: &Path) -> Vec<container::Drive> {
    drives(&[(&root.join("own"), 2.0), (&root.join("second"), 1.0)])
}

#[test]
fn a_killed_writer_resumes_to_the_same_bytes() {
    let task = |root: &Path| _ = write(&root.join("own"), &job(), &two_drives(root)).unwrap();
    let inspect = |own: &Path| match Container::open(own, true) {
        Err(ContainerError::NotAContainer { .. } | ContainerError::Unfinished { .. }) => {}
        _ => read_all(own).unwrap(),
    };
    survives_kills("kills::a_killed_writer_resumes_to_the_same_bytes", 100, |_| {}, task, inspect);
}

#[test]
fn a_killed_move_leaves_the_container_whole() {
    let prepare = |root: &Path| _ = write(&root.join("own"), &job(), &[]).unwrap();
    let task = |root: &Path| container::spread(&root.join("own"), &two_drives(root), 2, &|_| {}).unwrap();
    let inspect = |own: &Path| read_all(own).unwrap();
    survives_kills("kills::a_killed_move_leaves_the_container_whole", 25, prepare, task, inspect);
}
