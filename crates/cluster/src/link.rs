//! The connection to Redis, and the loop that calls it.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use redis::{AsyncConnectionConfig, ErrorKind, Msg, PushInfo, RedisResult};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::ledger::{Call, Outcome, Reply};
use crate::{Cluster, Cursor, Host, News, news, rows};

const SCRIPT: &str = include_str!("sync.lua");
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
/// The longest time between calls to Redis: when idle, and while requests run or wait.
const HEARTBEAT: Duration = Duration::from_secs(1);
const BUSY_PERIOD: Duration = Duration::from_millis(25);
/// Each running request lengthens the period of progress reports by this, to bound their traffic.
const PERIOD_PER_RUN: Duration = Duration::from_micros(50);
/// A new connection takes several round trips.
const CONNECT_TIMEOUTS: u32 = 4;
/// The most messages that may wait for the host. More are dropped, and the next [`News::Running`]
/// makes up for them.
const MAX_UNHEARD: usize = 1024;

pub(crate) async fn stay_connected(cluster: Arc<Cluster>, host: Arc<dyn Host>) {
    let (inbox, messages) = mpsc::channel(MAX_UNHEARD);
    tokio::join!(keep_syncing(&cluster, &host, &inbox), pass_on_news(&cluster, &*host, messages));
}

/// The connection's task does not do this itself. It would not yield while messages keep coming, so
/// a host that is slower than its peers would hold up Redis's replies, and the runtime's timers.
async fn pass_on_news(cluster: &Cluster, host: &dyn Host, mut messages: mpsc::Receiver<Msg>) {
    let mut batch = Vec::new();
    while messages.recv_many(&mut batch, MAX_UNHEARD).await > 0 {
        let mut by_peer = BTreeMap::<_, Vec<_>>::new();
        for message in batch.drain(..) {
            if let Some((peer, news)) = news::read(message.get_payload_bytes(), cluster.id) {
                by_peer.entry(peer).or_default().extend(news);
            }
        }
        let frees_a_place = by_peer.values().flatten().any(|item| matches!(item, News::Ended(..)));
        by_peer.into_iter().for_each(|(peer, news)| host.hear(peer, news));
        if frees_a_place && !cluster.ledger.lock().wanted.is_empty() {
            cluster.has_work.notify_one();
        }
        tokio::task::yield_now().await;
    }
}

async fn keep_syncing(cluster: &Arc<Cluster>, host: &Arc<dyn Host>, inbox: &mpsc::Sender<Msg>) {
    let mut is_reported = false;
    loop {
        let Err(error) = sync_until_failure(cluster, host, inbox, &mut is_reported).await;
        *cluster.connection.lock() = None;
        let outcome = {
            let mut ledger = cluster.ledger.lock();
            ledger.unsent.take_messages(cluster.id);
            let call = ledger.call(cluster.id);
            ledger.failed(call)
        };
        conclude(cluster, &**host, outcome);
        if !std::mem::replace(&mut is_reported, true) {
            let (cause, replicas) =
                (tailwise_config::explain_tls(&error), cluster.status().replicas);
            tracing::warn!(
                cause,
                replicas,
                "no Redis; keeping to this replica's share of each limit"
            );
        }
        sleep(RECONNECT_PAUSE).await;
    }
}

/// Connects, and calls until that fails.
async fn sync_until_failure(
    cluster: &Arc<Cluster>,
    host: &Arc<dyn Host>,
    inbox: &mpsc::Sender<Msg>,
    is_reported: &mut bool,
) -> RedisResult<Infallible> {
    let script = connect(cluster, inbox.clone()).await?;
    let (mut next_report, mut has_runs) = (Instant::now(), false);
    let mut last_report = next_report;
    loop {
        // The lock is held while listing, so that the list stays in order with the news of requests
        // that start.
        if Instant::now() >= next_report || !has_runs {
            let mut ledger = cluster.ledger.lock();
            let runs = host.running();
            has_runs = !runs.is_empty();
            next_report =
                Instant::now() + (BUSY_PERIOD + PERIOD_PER_RUN * runs.len() as u32).min(HEARTBEAT);
            if has_runs || last_report.elapsed() >= HEARTBEAT / 2 {
                ledger.unsent.push(&News::Running(runs));
                last_report = Instant::now();
            }
        }
        let (call, messages) = {
            let mut ledger = cluster.ledger.lock();
            (ledger.call(cluster.id), ledger.unsent.take_messages(cluster.id))
        };
        match send(cluster, &script, &call, messages).await {
            Ok(reply) => {
                let outcome = cluster.ledger.lock().answered(call, reply);
                conclude(cluster, &**host, outcome);
            }
            Err(error) => {
                let outcome = cluster.ledger.lock().failed(call);
                conclude(cluster, &**host, outcome);
                return Err(error);
            }
        }
        let status = cluster.status();
        if status.is_up && std::mem::take(is_reported) {
            tracing::info!(replicas = status.replicas, "Redis is back; limits are shared again");
        }
        let is_busy = has_runs || cluster.ledger.lock().has_more_to_sync();
        let _ = timeout(if is_busy { BUSY_PERIOD } else { HEARTBEAT }, cluster.has_work.notified())
            .await;
    }
}

/// Returns the script's hash.
async fn connect(cluster: &Cluster, inbox: mpsc::Sender<Msg>) -> RedisResult<String> {
    let client = cluster.settings.lock().redis.clone();
    let connect_timeout = cluster.timeout() * CONNECT_TIMEOUTS;
    let on_push = move |push: PushInfo| {
        if let Some(message) = Msg::from_push_info(push) {
            let _ = inbox.try_send(message);
        }
        Ok::<(), Infallible>(())
    };
    let options = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(connect_timeout))
        .set_response_timeout(Some(connect_timeout))
        .set_push_sender(on_push);
    let mut connection = client.get_multiplexed_async_connection_with_config(&options).await?;
    connection.subscribe(channel(cluster)).await?;
    let script = redis::cmd("SCRIPT").arg("LOAD").arg(SCRIPT).query_async(&mut connection).await?;
    let hash =
        redis::cmd("SCRIPT").arg("LOAD").arg(rows::SCRIPT).query_async(&mut connection).await?;
    let number = cluster.rows_script.lock().connection + 1;
    *cluster.rows_script.lock() = rows::Loaded { hash, connection: number };
    *cluster.connection.lock() = Some(connection);
    Ok(script)
}

async fn send(
    cluster: &Cluster,
    script: &str,
    call: &Call,
    messages: Vec<Vec<u8>>,
) -> RedisResult<Reply> {
    let moved = (ErrorKind::Client, "its address has changed");
    let mut connection = cluster.connection.lock().clone().ok_or(moved)?;
    let keys = [cluster.key("replicas"), cluster.key("rates")];
    let call = serde_json::to_vec(call).map_err(std::io::Error::from)?;
    let mut both = redis::pipe();
    both.cmd("EVALSHA").arg(script).arg(keys.len()).arg(&keys).arg(call);
    for message in messages {
        both.publish(channel(cluster), message).ignore();
    }
    let late = |_| (ErrorKind::Client, "no answer within cluster.timeout");
    let (reply,) =
        timeout(cluster.timeout(), both.query_async(&mut connection)).await.map_err(late)??;
    Ok(reply)
}

/// Channels, unlike keys, are common to all of a server's databases.
fn channel(cluster: &Cluster) -> String {
    let database = cluster.settings.lock().redis.get_connection_info().redis_settings().db();
    cluster.key(&format!("news:{database}"))
}

fn conclude(cluster: &Arc<Cluster>, host: &dyn Host, outcome: Outcome) {
    outcome.judged.into_iter().for_each(|judged| judged.deliver(cluster));
    for (place, allowance) in outcome.allowances {
        if let Some(cap) = host.allow(place.resource, allowance) {
            cluster.ledger.lock().wanted.entry(place.resource).or_insert(cap);
        }
    }
    cluster.rounds.send_modify(|rounds| *rounds += 1);
}

impl Cluster {
    /// Checks that Redis allows everything that a replica will ask of it.
    pub async fn check(settings: &tailwise_config::Cluster) -> Result<(), String> {
        let (cluster, (inbox, _)) = (Self::new(settings.clone()), mpsc::channel(1));
        cluster.ledger.lock().is_leaving = true;
        let call = cluster.ledger.lock().call(cluster.id);
        let tried = async {
            send(&cluster, &connect(&cluster, inbox).await?, &call, vec![Vec::new()]).await?;
            cluster.exchange_rows(&mut Cursor::default(), &[]).await
        };
        let result = tried.await.map(drop).map_err(|error| tailwise_config::explain_tls(&error));
        *cluster.connection.lock() = None;
        result
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;
    use redis::{PushKind, Value};

    use super::*;
    use crate::Resource;

    /// Each call's peer, and the runs that its news names.
    #[derive(Default)]
    struct Heard(Mutex<Vec<(u64, Vec<u64>)>>);

    impl Host for Heard {
        fn hear(&self, peer: u64, news: Vec<News>) {
            let run = |item| if let News::FirstToken(run) = item { Some(run) } else { None };
            self.0.lock().push((peer, news.into_iter().filter_map(run).collect()));
        }

        fn running(&self) -> Vec<(u64, u32)> {
            Vec::new()
        }

        fn allow(&self, _: Resource, _: u32) -> Option<u32> {
            None
        }
    }

    #[tokio::test]
    async fn a_backlog_reaches_the_host_in_order_and_in_one_call_for_each_peer() {
        let cluster = Cluster::new(tailwise_config::Cluster {
            redis: redis::Client::open("redis://never.invalid").unwrap(),
            namespace: String::new(),
            timeout: Duration::ZERO,
        });
        let (inbox, messages) = mpsc::channel(MAX_UNHEARD);
        for (run, sender) in [1, 2, cluster.id, 1, 2, 1].into_iter().enumerate() {
            let mut unsent = news::Unsent::default();
            unsent.push(&News::FirstToken(run as u64));
            let data = [Vec::new(), unsent.take_messages(sender).remove(0)].map(Value::BulkString);
            let push = PushInfo { kind: PushKind::Message, data: data.into() };
            inbox.try_send(Msg::from_push_info(push).unwrap()).unwrap();
        }
        drop(inbox);
        let heard = Heard::default();
        pass_on_news(&cluster, &heard, messages).await;
        assert_eq!(heard.0.into_inner(), [(1, vec![0, 3, 5]), (2, vec![1, 4])]);
    }
}
