name: joint_iid
_target_: stability_gap.methods.joint.JointIID
