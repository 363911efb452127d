//! Finds the cycles of a directed graph.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

/// The nodes that each node leads to, with a label for each edge.
pub type Graph<N, E> = BTreeMap<N, BTreeMap<N, E>>;

/// Nodes that all reach one another.
pub struct Tangle<'a, N, E> {
    pub members: Vec<&'a N>,
    /// The edges of its shortest cycle.
    pub shortest: Vec<&'a E>,
}

pub fn tangles<N: Ord, E>(graph: &Graph<N, E>) -> Vec<Tangle<'_, N, E>> {
    let routes: BTreeMap<_, _> = graph.keys().map(|node| (node, routes_from(graph, node))).collect();
    let reaches = |from: &N, to: &N| routes.get(from).is_some_and(|routes| routes.contains_key(to));
    let groups: BTreeSet<Vec<_>> = (graph.keys().filter(|node| reaches(node, node)))
        .map(|node| graph.keys().filter(|other| reaches(node, other) && reaches(other, node)).collect())
        .collect();
    let tangle = |members: Vec<_>| {
        let cycles = members.iter().map(|member| &routes[member][member]);
        Tangle { shortest: cycles.min_by_key(|cycle| cycle.len()).cloned().unwrap_or_default(), members }
    };
    groups.into_iter().map(tangle).collect()
}

/// A shortest way, of at least one edge, to each node that can be reached.
fn routes_from<'a, N: Ord, E>(graph: &'a Graph<N, E>, start: &'a N) -> BTreeMap<&'a N, Vec<&'a E>> {
    let (mut routes, mut queue) = (BTreeMap::new(), VecDeque::from([(start, Vec::new())]));
    while let Some((node, route)) = queue.pop_front() {
        for (next, edge) in graph.get(node).into_iter().flatten() {
            routes.entry(next).or_insert_with(|| {
                let longer = [&route[..], &[edge]].concat();
                queue.push_back((next, longer.clone()));
                longer
            });
        }
    }
    routes
}
