<mujoco model="tabletop">
  <option timestep="0.004" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <statistic extent="1"/>
  <visual>
    <quality shadowsize="1024" offsamples="0" numslices="16" numstacks="8" numquads="1"/>
    <headlight ambient="0.45 0.45 0.45" diffuse="0.25 0.25 0.25" specular="0 0 0"/>
    <map znear="0.01" zfar="3"/>
  </visual>

  <!-- For the background shift. They are grey, and take the table's colour. -->
  <asset>
    <texture name="chequered" type="2d" builtin="checker" rgb1="1 1 1" rgb2="0.6 0.6 0.6" width="64" height="64"/>
    <texture name="tiled" type="2d" builtin="flat" rgb1="1 1 1" mark="edge" markrgb="0.4 0.4 0.4" width="16" height="16"/>
    <texture name="speckled" type="2d" builtin="flat" rgb1="1 1 1" mark="random" markrgb="0.5 0.5 0.5" random="0.3" width="16" height="16"/>
    <texture name="shaded" type="2d" builtin="gradient" rgb1="1 1 1" rgb2="0.5 0.5 0.5" width="64" height="64"/>
    <material name="chequered" texture="chequered" texuniform="true" specular="0"/>
    <material name="tiled" texture="tiled" texuniform="true" specular="0"/>
    <material name="speckled" texture="speckled" texuniform="true" specular="0"/>
    <material name="shaded" texture="shaded" texuniform="true" specular="0"/>
  </asset>

  <default>
    <geom solref="0.01 1"/>
    <default class="object">
      <geom mass="0.05" condim="6" friction="1 0.01 0.004"/>
    </default>
    <default class="gripper">
      <geom type="box" rgba="0.3 0.32 0.36 1" contype="2" conaffinity="1" friction="1.5 0.02 0.004"/>
      <joint type="slide"/>
    </default>
  </default>

  <worldbody>
    <light directional="true" dir="0.3 0.4 -1" diffuse="0.45 0.45 0.45" specular="0 0 0" castshadow="false"/>
    <geom name="table" type="plane" size="2 2 1" rgba="0.62 0.54 0.44 1"/>
    <camera name="front" pos="0 -0.52 0.66" xyaxes="1 0 0 0 0.765 0.644" fovy="29"/>

    <!-- The hand's origin is the point between its fingertips. -->
    <body name="hand" childclass="gripper" gravcomp="1">
      <joint name="x" axis="1 0 0"/>
      <joint name="y" axis="0 1 0"/>
      <joint name="z" axis="0 0 1"/>
      <geom pos="0 0 0.062" size="0.055 0.012 0.008" mass="0.4"/>
      <geom type="cylinder" pos="0 0 0.085" size="0.012 0.015" mass="0.1"/>
      <camera name="wrist" pos="0 -0.08 0.08" xyaxes="1 0 0 0 0.8 0.6" fovy="75"/>
      <body name="left finger" gravcomp="1">
        <joint name="left finger" axis="-1 0 0" range="0 0.045"/>
        <geom pos="-0.005 0 0.02" size="0.005 0.014 0.034" mass="0.05"/>
      </body>
      <body name="right finger" gravcomp="1">
        <joint name="right finger" axis="1 0 0" range="0 0.045"/>
        <geom pos="0.005 0 0.02" size="0.005 0.014 0.034" mass="0.05"/>
      </body>
    </body>

    <body name="red cube" childclass="object">
      <freejoint name="red cube"/><geom type="box" size="0.02 0.02 0.02" rgba="0.9 0.1 0.1 1"/>
    </body>
    <body name="yellow cube" childclass="object">
      <freejoint name="yellow cube"/><geom type="box" size="0.02 0.02 0.02" rgba="0.95 0.9 0.1 1"/>
    </body>
    <body name="green cylinder" childclass="object">
      <freejoint name="green cylinder"/><geom type="cylinder" size="0.022 0.02" rgba="0.1 0.75 0.15 1"/>
    </body>
    <body name="purple cylinder" childclass="object">
      <freejoint name="purple cylinder"/><geom type="cylinder" size="0.022 0.02" rgba="0.6 0.15 0.85 1"/>
    </body>
    <body name="blue ball" childclass="object">
      <freejoint name="blue ball"/><geom type="sphere" size="0.023" rgba="0.1 0.25 0.95 1"/>
    </body>
    <body name="orange ball" childclass="object">
      <freejoint name="orange ball"/><geom type="sphere" size="0.023" rgba="1 0.5 0.02 1"/>
    </body>

    <body name="white plate" mocap="true"><geom type="cylinder" size="0.055 0.004" rgba="0.97 0.97 0.97 1"/></body>
    <body name="pink plate" mocap="true"><geom type="cylinder" size="0.055 0.004" rgba="1 0.6 0.8 1"/></body>
    <body name="teal tray" mocap="true"><geom type="box" size="0.05 0.05 0.004" rgba="0.2 0.75 0.75 1"/></body>
  </worldbody>

  <equality>
    <joint joint1="left finger" joint2="right finger" solref="0.01 1"/>
  </equality>

  <actuator>
    <position joint="x" kp="6000" kv="120" forcerange="-40 40"/>
    <position joint="y" kp="6000" kv="120" forcerange="-40 40"/>
    <position joint="z" kp="6000" kv="120" forcerange="-25 40"/>
    <position joint="left finger" kp="300" kv="8"/>
    <position joint="right finger" kp="300" kv="8"/>
  </actuator>
</mujoco>
