//! Shares among clients that each send again when they have their reply.

use std::collections::{HashMap, VecDeque};

use tailwise_core::{Policy, Priority};
use tailwise_scheduler::*;

use crate::fleet::*;

const STEP: f64 = 0.05;
const STEPS_A_REPLY: usize = 8;

#[derive(Clone, Copy)]
struct Clients {
    count: usize,
    share: Share,
    /// They start this many steps late, and perhaps use another model.
    late: usize,
    other_model: bool,
}

fn clients(count: usize, weight: f64) -> Clients {
    Clients { count, share: Share { weight, ..Share::default() }, late: 0, other_model: false }
}

fn batch(count: usize) -> Clients {
    Clients {
        share: Share { priority: Priority::Batch, ..Share::default() },
        ..clients(count, 1.0)
    }
}

/// The second tenant's part of the replies in the 40 s for which both send.
fn share_of_second(policy: Policy, slot_count: u32, tenants: [Clients; 2]) -> f64 {
    let mut fleet = Fleet::alike(policy, 1, slots(slot_count));
    let pools = [fleet.pool, fleet.scheduler.add_pool(rules(policy))];
    let models = pools.map(|pool| (pool, model())).into();
    fleet.scheduler.describe(fleet.now, BackendId(0), slots(slot_count), models);
    for (id, tenant) in (1..).zip(tenants) {
        let rules = TenantRules { share: tenant.share, ..TenantRules::default() };
        fleet.scheduler.set_tenant(fleet.now, TenantId(id), rules);
    }
    let (mut owners, mut running, mut served) = (HashMap::new(), VecDeque::new(), [0.0; 2]);
    for step in 0..tenants[1].late + 800 {
        let starting = (0..2).filter(|at| tenants[*at].late == step);
        let mut senders: Vec<_> = starting.flat_map(|at| vec![at; tenants[at].count]).collect();
        while let Some((_, ticket)) = running.pop_front_if(|(due, _)| *due <= step) {
            fleet.finish(ticket);
            served[owners[&ticket]] += f64::from(step >= tenants[1].late);
            senders.push(owners[&ticket]);
        }
        for at in senders {
            let (tenant, pool) =
                (TenantId(at as u64 + 1), pools[usize::from(tenants[at].other_model)]);
            let request =
                Request { tenant, pool, streams: false, max_output: Some(1), ..fleet.request(100) };
            owners.insert(fleet.submit(request), at);
        }
        fleet.pass(STEP);
        while let Some((ticket, decision)) = fleet.scheduler.next_decision() {
            assert!(decision.is_ok(), "{decision:?}");
            running.push_back((step + STEPS_A_REPLY, ticket));
        }
    }
    served[1] / (served[0] + served[1])
}

#[test]
fn shares_follow_weights_however_long_each_queue_is() {
    for policy in [Policy::Slo, Policy::LeastRequests] {
        for (slots, tenants, due) in [
            (4, [clients(10, 1.0), clients(30, 3.0)], 0.75),
            (4, [clients(10, 1.0), clients(30, 1.0)], 0.5),
            (4, [clients(8, 1.0), clients(8, 10.0)], 10.0 / 11.0),
            (16, [clients(40, 1.0), clients(70, 3.0)], 0.75),
            (4, [clients(12, 1.0), Clients { late: 400, ..clients(12, 10.0) }], 10.0 / 11.0),
            (4, [clients(12, 3.0), Clients { late: 400, ..clients(12, 1.0) }], 0.25),
            (4, [clients(10, 1.0), batch(10)], 0.1),
            (2, [clients(6, 1.0), Clients { other_model: true, ..batch(3) }], 0.1),
        ] {
            let share = share_of_second(policy, slots, tenants);
            assert!((share - due).abs() < 0.025, "{policy}, {slots} slots: {share} for {due}");
        }
    }
}
