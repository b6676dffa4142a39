"use strict";
// This script draws each plot with Plotly when it scrolls near the window, in the colours of the style sheet.
(() => {
  const narrow = matchMedia("(max-width: 640px)");
  const dark = matchMedia("(prefers-color-scheme: dark)");
  const canvases = [...document.querySelectorAll(".canvas")];
  const axis = {
    automargin: true, gridcolor: "--line", linecolor: "--line", zerolinecolor: "--line",
    spikecolor: "--muted", spikethickness: 1, ticklabelstandoff: 4, title: { standoff: 8, font: { size: 12 } },
  };
  const base = {
    paper_bgcolor: "--card", plot_bgcolor: "--card", showlegend: false,
    font: { color: "--muted", size: 12, family: getComputedStyle(document.body).fontFamily },
    margin: { l: 58, r: 14, t: 26, b: 44 },
    legend: { orientation: "h", traceorder: "normal", x: 0, xref: "container", y: 0, yref: "container", yanchor: "bottom" },
    hoverlabel: { bgcolor: "--card", bordercolor: "--muted", font: { color: "--ink" }, namelength: -1 },
    modebar: { bgcolor: "--card", color: "--grey", activecolor: "--ink" },
    xaxis: axis, yaxis: axis,
  };
  const config = { responsive: true, displaylogo: false, showTips: false, modeBarButtons: [["resetScale2d", "toImage"]] };

  const isRecord = (value) => value?.constructor === Object;
  const merged = (under, over) => {
    const result = { ...under };
    for (const [key, value] of Object.entries(over)) {
      result[key] = isRecord(value) && isRecord(under[key]) ? merged(under[key], value) : value;
    }
    return result;
  };

  // Replace CSS variables with their colours, but only under colour keys, so that a user's name is never replaced.
  const withColours = (value, style, isColour) => {
    if (Array.isArray(value)) return value.map((each) => withColours(each, style, isColour));
    if (isRecord(value)) {
      return Object.fromEntries(Object.entries(value).map(
        ([key, each]) => [key, key === "z" ? each : withColours(each, style, key.includes("color"))]));
    }
    return isColour && typeof value === "string" ? style.getPropertyValue(value).trim() : value;
  };

  const hovers = (z, { rows, columns, states }) => z.map((row, y) => row.map((cell, x) =>
    `<b>${rows[y]}</b><br>${columns[x]}: ${states[cell] ?? (10 ** cell).toExponential(1)}`));

  // Plotly takes longer to start than the rest of the page, so it starts only after the text is on the screen.
  const startPlotly = () => {
    const script = document.createElement("script");
    script.textContent = document.getElementById("plotly-source").textContent;
    document.body.append(script);
  };

  const draw = async (canvas) => {
    if (!window.Plotly) startPlotly();
    const figure = JSON.parse(canvas.nextElementSibling.textContent);
    const style = getComputedStyle(canvas);
    const layout = merged(merged(base, figure.layout), narrow.matches ? figure.narrow : {});
    if (matchMedia("(pointer: coarse)").matches) layout.dragmode = false; // On a touch screen, dragging scrolls.
    const data = withColours(figure.data, style);
    if (figure.cells) data[0].text = hovers(data[0].z, figure.cells);
    canvas.dataset.state = "drawing";
    await Plotly.newPlot(canvas, data, withColours(layout, style), config);
    canvas.dataset.state = "drawn";
  };

  const observer = new IntersectionObserver((entries) => {
    for (const { target, isIntersecting } of entries) {
      if (isIntersecting && !target.dataset.state) {
        target.dataset.state = "due";
        setTimeout(draw, 0, target);
      }
    }
  }, { rootMargin: "300px" });
  const observe = () => {
    observer.disconnect();
    for (const canvas of canvases) {
      delete canvas.dataset.state;
      observer.observe(canvas);
    }
  };
  observe();
  for (const query of [narrow, dark]) query.addEventListener("change", observe);
  addEventListener("beforeprint", () => canvases.filter((canvas) => !canvas.dataset.state).forEach(draw));
})();
