//! The ids and router weights with which a projection of an expert layer is verified and timed.

use fastrand::Rng;
use skinnygemm::internal::planning::Routes;
use skinnygemm::{Device, Result, Tensor};

/// Calls take this many routings in turn, so that the experts of one have left the cache when its turn comes again.
const TURNS: usize = 17;

/// Each token chooses different experts, all as likely.
pub(super) struct Routings {
    ids: Vec<Tensor>,
    turn: usize,
    /// Where the stack has only some of the experts, which are the first.
    pub map: Option<Tensor>,
    pub weights: (Tensor, Vec<f32>),
    /// The expert of each pair in the first routing.
    pub first: Vec<Option<usize>>,
    /// The mean number of the stack's experts that a routing uses, and of pairs that have one.
    pub in_use: [f64; 2],
}

impl Routings {
    pub(super) fn new(routes: Routes, tokens: usize, device: Device) -> Result<Self> {
        let [experts, choices, top_k] = [routes.experts, routes.choices, routes.top_k].map(|it| it as usize);
        let (rng, shape, mut all) = (&mut Rng::with_seed(4), [tokens, top_k], Vec::from_iter(0..choices as i32));
        let mut choose = |pair: usize| {
            let place = pair % top_k % choices;
            all.swap(place, rng.usize(place..choices));
            all[place]
        };
        let ids = Vec::from_iter((0..TURNS).map(|_| Vec::from_iter((0..tokens * top_k).map(&mut choose))));
        let local = |&id: &i32| Some(id as usize).filter(|&id| id < experts);
        let mut in_use = [0.0; 2];
        for mut used in ids.iter().map(|ids| Vec::from_iter(ids.iter().filter_map(local))) {
            in_use[1] += used.len() as f64 / TURNS as f64;
            used.sort_unstable();
            used.dedup();
            in_use[0] += used.len() as f64 / TURNS as f64;
        }
        let map = Vec::from_iter((0..choices as i32).map(|id| if local(&id).is_some() { id } else { -1 }));
        let weights = Vec::from_iter((0..tokens * top_k).map(|_| rng.f32()));
        Ok(Self {
            first: ids[0].iter().map(local).collect(),
            ids: ids.iter().map(|ids| Tensor::from_slice(ids, &shape, device)).collect::<Result<_>>()?,
            turn: 0,
            map: (experts < choices).then(|| Tensor::from_slice(&map, &[choices], device)).transpose()?,
            weights: (Tensor::from_slice(&weights, &shape, device)?, weights),
            in_use,
        })
    }

    /// Makes the first routing the next.
    pub(super) fn rewind(&mut self) {
        self.turn = 0;
    }

    pub(super) fn advance(&mut self) {
        self.turn = (self.turn + 1) % TURNS;
    }

    pub(super) fn ids(&self) -> &Tensor {
        &self.ids[self.turn]
    }
}
