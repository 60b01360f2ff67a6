//! Decode speed against the memory budget.

use std::path::Path;

use anyhow::Result;
use plotters::prelude::*;

const COLOURS: [RGBColor; 2] = [RGBColor(0x1F, 0x6F, 0xB4), RGBColor(0xD9, 0x6B, 0x1E)];

/// Each line is an engine's name and its points: GiB, and tokens a second.
pub fn draw(path: &Path, lines: &[(&str, Vec<(f64, f64)>)]) -> Result<()> {
    let points = || lines.iter().flat_map(|(_, points)| points);
    let [right, top] = [
        points().map(|point| point.0).fold(0.0, f64::max),
        points().map(|point| point.1).fold(0.0, f64::max),
    ];
    let canvas = SVGBackend::new(path, (720, 380)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&canvas)
        .caption("Decoding at Kimi-Linear's shapes", ("sans-serif", 22))
        .margin(14)
        .x_label_area_size(44)
        .y_label_area_size(52)
        .build_cartesian_2d(0.0..right * 1.04, 0.0..top * 1.15)?;
    let whole = |value: &f64| format!("{value:.0}");
    let mut mesh = chart.configure_mesh();
    mesh.max_light_lines(0).bold_line_style(BLACK.mix(0.1)).label_style(("sans-serif", 17));
    mesh.x_label_formatter(&whole)
        .y_label_formatter(&whole)
        .x_desc("memory budget, GiB")
        .y_desc("tokens a second")
        .draw()?;
    for ((name, points), colour) in lines.iter().zip(COLOURS) {
        let style = colour.filled().stroke_width(2);
        let line = chart.draw_series(LineSeries::new(points.iter().copied(), style).point_size(4))?;
        line.label(*name).legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(("sans-serif", 17))
        .draw()?;
    Ok(canvas.present()?)
}
