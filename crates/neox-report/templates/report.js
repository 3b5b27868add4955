const config = { responsive: true, displaylogo: false, modeBarButtonsToRemove: ["select2d", "lasso2d"] };

// A legend lies under its plot, which grows by the legend's height, however many runs it names.
async function draw(plot) {
  const { data, layout } = JSON.parse(plot.nextElementSibling.textContent);
  const height = layout.height;
  delete layout.height;
  layout.legend = { orientation: "h", traceorder: "normal", x: 0, y: 0, yref: "container", yanchor: "bottom" };
  plot.style.height = `${2 * height}px`;
  await Plotly.newPlot(plot, data, layout, config);
  const legend = plot.querySelector(".legend .bg")?.getBoundingClientRect().height ?? 0;
  plot.style.height = `${Math.ceil(height + legend)}px`;
  await Plotly.relayout(plot, { autosize: true });
}

// One at a time, so that the first plots show while the rest are drawn.
(async () => {
  for (const plot of document.querySelectorAll(".plot")) {
    await draw(plot);
    await new Promise((resume) => setTimeout(resume));
  }
})();
