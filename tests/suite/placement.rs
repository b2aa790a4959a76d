//! Placement's settings. They are process-wide, so they are tested away from the engine's own tests.

use hearth::placement::{Footprint, LayerFootprint, Policy, Rates, Rebalancer, solve};
use hearth_base::settings;

#[test]
fn a_setting_freezes_the_hot_sets() {
    let layer = LayerFootprint { unit_bytes: 1, heat: vec![0.5; 4], ..LayerFootprint::default() };
    let footprint = Footprint { layers: vec![layer], ..Footprint::default() };
    let plan = solve(&footprint, 2, &Rates::default(), Policy::Fill);
    for (value, moves) in [(Some("off"), false), (Some("on"), true), (None, true)] {
        settings::set("HEARTH_REBALANCE", value).unwrap();
        assert_eq!(Rebalancer::new(&footprint, &plan).is_some(), moves, "{value:?}");
    }
}
