//! An SVG with each row's samples on the left, and its median phases on the right.

use crate::results::{PHASES, Results, Row, Series, Unit};

const WIDTH: f64 = 1000.0;
const LINE: f64 = 18.0;
const MARGIN: f64 = 16.0;
/// Where the two panels begin, and how wide each is.
const SAMPLES_LEFT: f64 = 110.0;
const PHASES_LEFT: f64 = 600.0;
const PANEL: f64 = 380.0;

/// From Okabe and Ito's palette, which people with any common colour blindness can tell apart.
const PHASE_COLOURS: [u32; 6] = [0x99_9999, 0xf0_e442, 0x00_72b2, 0x00_9e73, 0xe6_9f00, 0xcc_79a7];
const SIDE_COLOURS: [u32; 2] = [0x00_72b2, 0xd5_5e00];

#[derive(Default)]
struct Canvas {
    shapes: String,
    /// The middle of the line that is being drawn.
    y: f64,
}

pub fn svg(results: &Results) -> String {
    let mut canvas = Canvas { y: MARGIN, ..Canvas::default() };
    canvas.text(MARGIN, "bold", &results.host.statement);
    for line in results.host.summary().lines() {
        canvas.y += LINE;
        canvas.text(MARGIN, "normal", line);
    }
    canvas.y += 1.5 * LINE;
    canvas.text(SAMPLES_LEFT, "normal", "Samples and median. Only rows that are compared share a scale.");
    for (index, (name, colour)) in PHASES.into_iter().zip(PHASE_COLOURS).enumerate() {
        let x = PHASES_LEFT - 30.0 + 76.0 * index as f64;
        canvas.bar(x, 8.0, colour);
        canvas.text(x + 11.0, "normal", name);
    }
    // A row with a baseline follows that, or another row with the same one.
    for related in results.rows.chunk_by(|_, next| next.baseline.is_some()) {
        let extent = |series: &Series| series.values().fold(phases(series).iter().sum(), f64::max);
        let extents = related.iter().flat_map(Row::sides).map(|(_, series)| extent(series));
        let scale = PANEL / extents.fold(f64::EPSILON, f64::max);
        related.iter().for_each(|row| canvas.row(row, scale));
    }
    let (shapes, height) = (canvas.shapes, canvas.y + MARGIN);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' font-family='sans-serif' \
         font-size='12'>\n<rect width='100%' height='100%' fill='white'/>\n{shapes}</svg>\n"
    )
}

fn phases(series: &Series) -> [f64; PHASES.len()] {
    PHASES.map(|name| series.part(name).unwrap_or(0.0).max(0.0))
}

impl Canvas {
    fn row(&mut self, row: &Row, scale: f64) {
        self.y += 1.5 * LINE;
        self.text(MARGIN, "bold", &format!("{}: {}", row.id, row.title.replace('`', "")));
        for ((side, series), colour) in row.sides().zip(SIDE_COLOURS) {
            self.y += LINE;
            self.text(MARGIN + 8.0, "normal", side);
            self.samples(series, row.unit, scale, colour);
            let mut x = PHASES_LEFT;
            for (time, colour) in phases(series).into_iter().zip(PHASE_COLOURS).filter(|&(time, _)| time > 0.0) {
                self.bar(x, time * scale, colour);
                x += time * scale;
            }
        }
    }

    fn samples(&mut self, series: &Series, unit: Unit, scale: f64, colour: u32) {
        let place = |value: f64| SAMPLES_LEFT + value.max(0.0) * scale;
        let median = series.median().unwrap_or_default();
        self.bar(SAMPLES_LEFT, place(median) - SAMPLES_LEFT, 0xe8_e8e8);
        for (index, value) in series.values().enumerate() {
            // Equal samples would hide one another.
            let (x, y) = (place(value), self.y + [0.0, -2.0, 2.0, -4.0, 4.0][index % 5]);
            self.shapes += &format!("<circle cx='{x:.1}' cy='{y}' r='2.5' fill='#{colour:06x}' opacity='0.55'/>\n");
        }
        self.text(SAMPLES_LEFT + PANEL + 8.0, "normal", &format!("{median:.2} {}", <&str>::from(unit)));
    }

    fn bar(&mut self, x: f64, width: f64, colour: u32) {
        let y = self.y - 6.0;
        self.shapes += &format!("<rect x='{x:.1}' y='{y}' width='{width:.1}' height='12' fill='#{colour:06x}'/>\n");
    }

    fn text(&mut self, x: f64, weight: &str, text: &str) {
        let (y, text) = (self.y + 4.0, text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"));
        self.shapes += &format!("<text x='{x}' y='{y}' font-weight='{weight}'>{text}</text>\n");
    }
}
