//! Runs the binary in a folder of its own, with none of this machine's environment.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, WaitOptions, kill_process, test_kill_process, waitpid};
use tempfile::{NamedTempFile, TempDir};

use super::wait_until;

pub struct Sandbox {
    folder: TempDir,
    program: PathBuf,
    env: Vec<(String, String)>,
    shell_prelude: Option<&'static str>,
}

impl Sandbox {
    pub fn new() -> Self {
        let (folder, program) = (TempDir::new().unwrap(), env!("CARGO_BIN_EXE_tailwise").into());
        let sandbox = Self { folder, program, env: Vec::new(), shell_prelude: None };
        let home = sandbox.path("");
        sandbox.env("HOME", home.display()).env("HF_HUB_OFFLINE", 1)
    }

    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.env.push((name.into(), value.to_string()));
        self
    }

    /// Runs a shell command, such as `ulimit`, in the process first.
    pub fn after(self, shell_prelude: &'static str) -> Self {
        Self { shell_prelude: Some(shell_prelude), ..self }
    }

    /// Runs the binary under another path.
    pub fn program(self, path: &Path) -> Self {
        Self { program: path.into(), ..self }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), text).unwrap();
    }

    /// `args` are split at spaces.
    pub fn spawn(&self, args: &str) -> Process {
        let binary = self.program.to_str().unwrap();
        let mut command = Command::new(self.shell_prelude.map_or(binary, |_| "/bin/sh"));
        if let Some(prelude) = self.shell_prelude {
            command.args(["-c", &format!("{prelude} && exec \"$0\" \"$@\""), binary]);
        }
        self.start(command.args(args.split_whitespace()))
    }

    /// Runs a script that stops at its first failure, with the binary on its `PATH`.
    pub fn shell(&self, script: &str) -> Process {
        let folder = Path::new(env!("CARGO_BIN_EXE_tailwise")).parent().unwrap();
        let script = format!("export PATH=\"$0:/usr/bin:/bin\"\n{script}");
        self.start(Command::new("/bin/sh").args(["-ec", &script]).arg(folder))
    }

    fn start(&self, command: &mut Command) -> Process {
        let output = NamedTempFile::new().unwrap();
        let append = || File::options().append(true).open(output.path()).unwrap();
        command.current_dir(&self.folder);
        command.env_clear().envs(self.env.iter().cloned());
        command.stdin(Stdio::null()).stdout(append()).stderr(append());
        Process { child: command.spawn().unwrap(), output }
    }

    #[track_caller]
    pub fn json(&self, args: &str) -> serde_json::Value {
        serde_json::from_str(&self.run(&format!("{args} --format json"), 0)).unwrap()
    }

    /// Checks the exit code, and returns the output.
    #[track_caller]
    pub fn run(&self, args: &str, code: i32) -> String {
        let mut process = self.spawn(args);
        assert_eq!(process.exit_code(), Some(code), "{args}\n{}", process.output());
        process.output()
    }
}

/// For a process that is not this one's child. One that nobody has waited for has ended too.
pub fn has_ended(pid: Pid) -> bool {
    let stat = fs::read_to_string(format!("/proc/{}/stat", pid.as_raw_pid()));
    test_kill_process(pid).is_err() || stat.is_ok_and(|stat| stat.contains(") Z "))
}

/// Dropping it kills it, and the processes that have taken over from it.
pub struct Process {
    child: Child,
    output: NamedTempFile,
}

impl Process {
    /// Stdout and stderr together.
    pub fn output(&self) -> String {
        fs::read_to_string(self.output.path()).unwrap()
    }

    /// Waits for a whole line with `part`, and returns what follows that.
    #[track_caller]
    pub fn wait_for(&self, part: &str) -> String {
        let rest = || Some(self.output().split_once(part)?.1.split_once('\n')?.0.to_owned());
        wait_until(&format!("it prints {part:?}"), || rest().is_some());
        rest().unwrap()
    }

    /// Those that upgrades have started, oldest first. They write to the same output.
    pub fn successors(&self) -> Vec<Pid> {
        let pid = |line: &str| {
            let (_, pid) = line.split_once("has taken over")?.1.split_once("pid=")?;
            Pid::from_raw(pid.strip_suffix('\n')?.parse().ok()?)
        };
        self.output().split_inclusive('\n').filter_map(pid).collect()
    }

    #[track_caller]
    pub fn wait_for_successors(&self) {
        wait_until("they have ended", || self.successors().into_iter().all(has_ended));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns once every thread has stopped, which is some time after the signal is sent.
    pub fn suspend(&self) {
        self.signal(Signal::STOP);
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        wait_until("it exits", || self.child.try_wait().unwrap().is_some());
        self.child.wait().unwrap().code()
    }

    #[track_caller]
    pub fn terminate(&mut self) {
        self.signal(Signal::TERM);
        assert_eq!(self.exit_code(), Some(0));
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        for pid in self.successors().into_iter().filter(|pid| !has_ended(*pid)) {
            let _ = kill_process(pid, Signal::KILL);
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("tailwise printed:\n{}", self.output());
        } else {
            assert!(!self.output().contains("panicked"), "{}", self.output());
        }
    }
}
