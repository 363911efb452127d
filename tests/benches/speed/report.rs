//! Figures, each beside its target.

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
}

#[derive(Default)]
pub struct Report {
    pub missed: usize,
}

impl Report {
    pub fn row(&mut self, what: &str, figure: f64, target: Target, detail: impl std::fmt::Display) {
        let (is_met, words, bound) = match target {
            Target::AtMost(bound) => (figure <= bound, "at most", bound),
            Target::AtLeast(bound) => (figure >= bound, "at least", bound),
        };
        self.missed += usize::from(!is_met);
        println!(
            "{what:<72} {figure:8.2}  target {words} {bound}{}  ({detail})",
            if is_met { "" } else { "  SHORT" }
        );
    }
}

pub fn median(figures: impl IntoIterator<Item = f64>) -> f64 {
    let mut figures: Vec<_> = figures.into_iter().collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}
