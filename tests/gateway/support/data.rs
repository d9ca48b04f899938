//! A sandbox's data folder, and what tests do to it.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use super::{Gateway, Mock, Sandbox, Setup, chat};

pub const JOURNAL: &str = "tailwise-data/journal.db";
pub const DAY_US: i64 = 24 * 3600 * 1_000_000;

impl Sandbox {
    /// With the data folder that the first release wrote, under its usual modes.
    pub fn released() -> Self {
        Self::written_by("data")
    }

    /// With a copy of a data folder in `tests/gateway/released`.
    pub fn written_by(release: &str) -> Self {
        let sandbox = Self::new();
        fs::create_dir(sandbox.path("tailwise-data")).unwrap();
        sandbox.chmod("tailwise-data", 0o755);
        let folder = format!("{}/tests/gateway/released/{release}", env!("CARGO_MANIFEST_DIR"));
        for file in fs::read_dir(folder).unwrap().map(Result::unwrap) {
            let name = format!("tailwise-data/{}", file.file_name().display());
            fs::copy(file.path(), sandbox.path(&name)).unwrap();
            sandbox.chmod(&name, if name.ends_with("key") { 0o600 } else { 0o644 });
        }
        sandbox
    }

    /// With a stopped gateway's journal of `count` fresh records, copies of a real one.
    pub fn with_records(mocks: &[Mock], count: usize) -> Self {
        let mut gateway = Gateway::over(mocks, "");
        gateway.call(&chat("Hi")).served_by();
        gateway.process.terminate();
        gateway.sandbox.sql(&format!(
            "CREATE TEMP TABLE copies AS
                 WITH RECURSIVE n(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM n WHERE n < {count})
                 SELECT requests.* FROM requests, n;
             UPDATE copies SET seq = rowid, id = rowid;
             DELETE FROM requests;
             INSERT INTO requests SELECT * FROM copies"
        ));
        gateway.sandbox
    }

    pub fn serve(self, mocks: &[Mock], config: &str) -> Gateway {
        Setup { sandbox: self, ..Setup::new(mocks, config) }.start()
    }

    pub fn sql(&self, statements: &str) {
        rusqlite::Connection::open(self.path(JOURNAL)).unwrap().execute_batch(statements).unwrap();
    }

    /// The names in a folder, sorted.
    pub fn list(&self, folder: &str) -> Vec<String> {
        let files = fs::read_dir(self.path(folder)).unwrap();
        let mut names: Vec<_> =
            files.map(|it| it.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    pub fn mode(&self, name: &str) -> u32 {
        fs::metadata(self.path(name)).unwrap().permissions().mode() & 0o777
    }

    pub fn chmod(&self, name: &str, mode: u32) {
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(mode)).unwrap();
    }
}

impl Gateway {
    /// Ends it with no chance to save anything.
    pub fn killed(self) -> Sandbox {
        drop(self.process);
        self.sandbox
    }

    pub fn generated_token(&self) -> Option<String> {
        let text = fs::read_to_string(self.sandbox.path("tailwise-data/admin.token"));
        text.ok().map(|text| text.trim().into())
    }

    /// Another gateway on the same data folder, with a config file of its own.
    pub fn neighbour(&self, mocks: &[Mock], config: &str) -> Self {
        let folder = self.sandbox.path("tailwise-data");
        Self::over(mocks, &format!("data_dir = {folder:?}\n{config}"))
    }
}
