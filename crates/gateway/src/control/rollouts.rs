//! Puts a rollout in force, whether a command, a schedule or another replica changed it.

use std::sync::Arc;
use std::time::Duration;

use tailwise_protocol::{ApiError, ErrorCode};

use super::Gateway;
use crate::experiment::RolloutChange;

const PERIOD: Duration = Duration::from_millis(250);

impl Gateway {
    /// It is in force and on the disk when this returns.
    pub async fn change_rollout(
        &self,
        experiment: String,
        change: RolloutChange,
    ) -> Result<(), ApiError> {
        let experiments = self.proxy.experiments.clone();
        let deciding = tokio::task::spawn_blocking(move || experiments.decide(&experiment, change));
        let saved =
            deciding.await.map_err(|error| ErrorCode::Internal.because(error.to_string()))??;
        self.reloader.reapply().await?;
        saved
    }

    pub(super) async fn follow_rollouts(&self) {
        if self.proxy.experiments.advance_rollouts() {
            // It fails only once a newer process has taken over.
            let _ = self.reloader.reapply().await;
        }
    }

    pub(super) async fn keep_following_rollouts(self: Arc<Self>) {
        loop {
            tokio::time::sleep(PERIOD).await;
            self.follow_rollouts().await;
        }
    }
}
