use super::*;

#[test]
fn every_change_names_a_field() {
    let exists = |name| Version::all().any(|version| Struct::ALL.iter().any(|&of| version.field(of, name).is_some()));
    for change in ROWS.iter().flat_map(|(_, changes)| *changes) {
        if let Adds(name) | Drops(name) | Sets(name, _) = change {
            assert!(exists(name), "{name}");
        }
    }
}

#[test]
fn a_conversion_keeps_the_common_fields_and_defaults_the_rest() {
    for (from, to) in Version::all().flat_map(|from| Version::all().map(move |to| (from, to))) {
        for of in Struct::ALL {
            let given = Vec::from_iter((1..=u8::MAX).take(from.size(of)));
            let converted = from.convert(of, &given, to);
            assert_eq!(converted.len(), to.size(of));
            for field in to.fields(of) {
                let expected = match from.field(of, field.name).map(|own| own.of(&given)) {
                    Some([_]) => &[1],
                    Some(value) => value,
                    None => &field.default,
                };
                assert_eq!(field.of(&converted), expected, "{} from {} to {}", field.name, from.name(), to.name());
            }
        }
    }
}
