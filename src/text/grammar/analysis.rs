//! Checks a parsed program and puts its rules in the order the automaton needs.

use hearth_base::{Result, err};

use super::program::{Address, Program, Symbol};

/// Refuses undefined and left-recursive rules, then renumbers the rest so that a rule's *leading
/// calls*, those it can make before consuming anything, go only to higher numbers or to itself.
///
/// Rules may lead to each other in a circle if all those calls are tail calls, as in
/// `list ::= item list | ""` where `item` may be empty. They then match the same texts, and merge.
pub(super) fn link(mut program: Program, names: &[&[u8]]) -> Result<Program> {
    let refuse = |rule: usize, problem: &str| {
        let name = names[rule].escape_ascii().to_string();
        Err(err!("grammar rule `{name:.64}` {problem}"))
    };
    if let Some(rule) = program.rules.iter().position(Vec::is_empty) {
        return refuse(rule, "is not defined");
    }
    let nullable = nullable_rules(&program);
    for op in &mut program.ops {
        if matches!(op.symbol, Symbol::Call(rule) if nullable[rule as usize]) {
            op.skip = 1;
        }
    }

    let rule_count = program.rules.len();
    let callees = (0..rule_count).map(|rule| leading_calls(&program, rule).map(|call| call.1).collect());
    let rank = rank_components(&callees.collect::<Vec<_>>());
    for rule in 0..rule_count {
        let mut calls = leading_calls(&program, rule);
        if calls.any(|(at, callee)| rank[callee] == rank[rule] && !program.is_tail(at)) {
            return refuse(rule, "is left-recursive");
        }
    }

    let mut ranked = vec![Vec::new(); rule_count];
    for (rule, alternatives) in program.rules.iter().enumerate() {
        ranked[rank[rule]].extend_from_slice(alternatives);
    }
    program.rules = ranked;
    for op in &mut program.ops {
        if let Symbol::Call(rule) = &mut op.symbol {
            *rule = rank[*rule as usize] as u32;
        }
    }
    Ok(program)
}

/// The address and callee of each call that `rule` can make before consuming anything.
fn leading_calls(program: &Program, rule: usize) -> impl Iterator<Item = (Address, usize)> {
    let leading = program.rules[rule].iter().flat_map(|&start| program.leading(start));
    leading.filter_map(|at| match program.symbol(at) {
        Symbol::Call(callee) => Some((at, callee as usize)),
        _ => None,
    })
}

/// Which rules match the empty string. Each alternative advances until it needs input or has to
/// wait for a callee to prove nullable, so the time is linear.
fn nullable_rules(program: &Program) -> Vec<bool> {
    let mut nullable = vec![false; program.rules.len()];
    let mut waiting = vec![Vec::new(); program.rules.len()];
    let mut ready = Vec::new();
    for (rule, alternatives) in program.rules.iter().enumerate() {
        ready.extend(alternatives.iter().map(|&start| (rule, start)));
    }
    while let Some((rule, from)) = ready.pop() {
        let at = program.leading(from).last().unwrap_or(from);
        match program.symbol(at) {
            Symbol::Return => {
                nullable[rule] = true;
                ready.append(&mut waiting[rule]);
            }
            Symbol::Call(callee) if nullable[callee as usize] => ready.push((rule, at + 1)),
            Symbol::Call(callee) => waiting[callee as usize].push((rule, at + 1)),
            _ => {}
        }
    }
    nullable
}

/// Numbers the strongly connected components so that edges never lead to a lower number
/// (Kosaraju's algorithm), and returns each node's number.
fn rank_components(edges: &[Vec<usize>]) -> Vec<usize> {
    const UNRANKED: usize = usize::MAX;
    let mut reversed = vec![Vec::new(); edges.len()];
    for (from, targets) in edges.iter().enumerate() {
        targets.iter().for_each(|&to| reversed[to].push(from));
    }
    let mut rank = vec![UNRANKED; edges.len()];
    let mut pending = Vec::new();
    for (number, leader) in postorder(edges).into_iter().rev().enumerate() {
        pending.push(leader);
        while let Some(node) = pending.pop() {
            if rank[node] == UNRANKED {
                rank[node] = number;
                pending.extend_from_slice(&reversed[node]);
            }
        }
    }
    rank
}

/// All nodes in the order in which a depth-first search leaves them.
fn postorder(edges: &[Vec<usize>]) -> Vec<usize> {
    let mut order = Vec::with_capacity(edges.len());
    let mut entered = vec![false; edges.len()];
    let mut path = Vec::new();
    for root in 0..edges.len() {
        if !std::mem::replace(&mut entered[root], true) {
            path.push((root, edges[root].iter()));
        }
        while let Some((node, targets)) = path.last_mut() {
            if let Some(&next) = targets.find(|&&target| !entered[target]) {
                entered[next] = true;
                path.push((next, edges[next].iter()));
            } else {
                order.push(*node);
                path.pop();
            }
        }
    }
    order
}
