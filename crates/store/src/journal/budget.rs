/// SQLite's default, and so the page size of every journal that this crate creates.
pub const PAGE_BYTES: u64 = 4096;
/// Roughly what a row takes besides its id, labels and blobs.
pub const ROW_BYTES: u64 = 128;
const SHARED_MEMORY_FILE_BYTES: u64 = 32 << 10;
const LARGEST_USUAL_WAL: u64 = 4 << 20;
/// Clients name end users freely. A tenant may have one named in a month's rollups for this much of
/// the size limit, up to the most.
const BYTES_PER_USER: u64 = 32 << 10;
const MOST_USERS: u64 = 10_000;

/// How the size limit is shared among the journal's files. In bytes, except `users`.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The database file is shrunk when it is larger.
    pub file: u64,
    /// Old rows are deleted when rows take more. The slack below `file` lets new rows reuse
    /// their pages, so that a full journal does not shrink and grow with every batch.
    pub rows: u64,
    /// The write-ahead log is checkpointed at this size.
    pub wal: u64,
    /// Writing pauses while a reader keeps the write-ahead log from shrinking below this size.
    pub pinned_wal: u64,
    /// The rows inserted by one transaction.
    pub insert: u64,
    /// The rows deleted, or pages moved, by one transaction. More than `insert`, to keep up.
    pub prune: u64,
    /// The oldest rollups of a grain are deleted when they take more. It is a part of `rows`.
    pub rollups: u64,
    /// The end users that a month's rollups name, for each tenant.
    pub users: u32,
}

impl Budget {
    pub fn new(max_bytes: u64) -> Self {
        let wal = (max_bytes / 16).min(LARGEST_USUAL_WAL);
        // The transaction that crosses the checkpoint's threshold overshoots it.
        let file = max_bytes.saturating_sub(2 * wal + SHARED_MEMORY_FILE_BYTES);
        let rows = file.saturating_sub(wal / 2);
        Self {
            file,
            rows,
            wal,
            pinned_wal: max_bytes / 4,
            insert: wal / 4,
            prune: wal / 2,
            rollups: max_bytes / 8,
            users: (max_bytes / BYTES_PER_USER).min(MOST_USERS) as u32,
        }
    }
}
